"""Each task of `llmtune eval` has a module here."""
