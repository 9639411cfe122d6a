"""Scores from models, functions and services, and their shaping into a signal."""
