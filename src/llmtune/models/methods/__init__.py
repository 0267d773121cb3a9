"""A tuning method decides which weights are trained."""
