"""Runs `llmtune sweep`."""
