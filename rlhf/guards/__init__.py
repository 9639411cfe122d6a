"""Detectors (numbers in, findings out) and the policy that turns findings into actions."""
