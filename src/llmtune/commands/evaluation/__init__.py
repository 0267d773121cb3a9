"""`llmtune eval` measures a model, or compares two."""
