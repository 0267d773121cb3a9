"""A reward is a Python function, a run of the rm stage, or a classifier."""
