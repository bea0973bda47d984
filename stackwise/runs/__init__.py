"""A run's folder, checkpoints, history, logs and progress. This package knows no task."""
