"""Trains and runs a network that turns a context into a LoRA. See Doc-to-LoRA, arxiv.org/abs/2602.15902."""
