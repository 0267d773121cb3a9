"""Finds the records that are alike, within the training data and between it and the evaluation data."""
