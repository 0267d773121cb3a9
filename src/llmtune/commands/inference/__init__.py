"""These modules run a model without training it, for `chat`, `predict`, `eval` and `load`."""
