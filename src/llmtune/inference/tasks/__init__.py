"""The tests that `llmtune eval` runs, one to a file."""
