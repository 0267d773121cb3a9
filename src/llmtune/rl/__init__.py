"""Reinforcement learning: sampling answers, rewarding them, and the arithmetic on the results."""
