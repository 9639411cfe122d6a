"""Logs in, findings and plots out."""
