"""These modules load a model, choose which weights are trained, and score micro-batches with it."""
