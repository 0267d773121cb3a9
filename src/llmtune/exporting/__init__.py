"""`llmtune export`: a run as a standalone transformers model."""
