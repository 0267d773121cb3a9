"""Keeps a run's directory: its settings, logs, checkpoints and weights."""
