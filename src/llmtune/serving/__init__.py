"""These modules run a model without training it, for `llmtune chat`, `predict` and `eval`."""
