"""A metric grades completions against references. `eval`, training and rewards share them."""
