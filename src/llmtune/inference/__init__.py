"""`llmtune chat`, `predict` and `eval`: running a model without training it."""
