"""`llmtune check` finds out what a training command would do, without loading weights."""
