"""Tuning for plain torch on a CPU."""
