"""Sampling, and the minimum-length floor."""
