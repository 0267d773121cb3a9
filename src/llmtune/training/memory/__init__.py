"""Fits a run into the memory of its devices."""
