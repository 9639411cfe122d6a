"""A run's folder: logs, checkpoints and trackers."""
