"""A run's folder: logs, checkpoints, exports and trackers."""
