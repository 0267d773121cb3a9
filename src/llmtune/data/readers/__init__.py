"""Readers turn files, Hub data sets and objects in memory into records."""
