"""One generator serves rollouts, evaluation and chat."""
