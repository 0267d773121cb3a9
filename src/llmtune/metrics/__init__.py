"""Figures from a model's outputs, and how sure a difference between two models is."""
