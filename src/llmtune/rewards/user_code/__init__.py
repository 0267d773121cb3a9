"""Runs users' Python under a time limit."""
