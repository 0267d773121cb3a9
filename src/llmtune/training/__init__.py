"""`run` takes a stage from its settings to saved weights, and the `Trainer` in trainer.py trains it."""
