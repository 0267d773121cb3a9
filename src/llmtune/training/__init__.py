"""`run` takes a stage from flags to saved weights, and `loop` trains it."""
