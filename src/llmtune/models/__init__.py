"""Loading a model, choosing what is trained, and scoring rows with it."""
