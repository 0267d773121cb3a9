"""Logs a run, and shows it to the user, to callbacks and to trackers."""
