"""These modules sample completions, reward them, and compute advantages and losses."""
