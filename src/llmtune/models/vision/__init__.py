"""Gives images to a multimodal model."""
