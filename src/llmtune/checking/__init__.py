"""`llmtune check`: what a training command would do, found without loading weights."""
