"""Holds the one module that a vLLM server imports. It needs nothing else of llmtune."""
