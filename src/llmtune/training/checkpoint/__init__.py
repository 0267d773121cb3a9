"""Saves checkpoints, and decides which one a run continues from."""
