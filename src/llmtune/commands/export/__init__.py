"""`llmtune export` turns a run into a standalone transformers model."""
