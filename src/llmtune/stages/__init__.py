"""Each algorithm has a module here, and is written against `llmtune.Stage` as a user's stage would be."""
