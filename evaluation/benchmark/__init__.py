"""The parts of speed.py. Each `run_` module runs in its tool's own environment."""
