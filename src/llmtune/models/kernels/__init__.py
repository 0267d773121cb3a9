"""Each operator has a plain version and fast ones here: attention, LoRA, MLP, norm and log-probabilities."""
