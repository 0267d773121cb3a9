"""Turns text into a score: built-in metrics, reward models and users' functions."""
