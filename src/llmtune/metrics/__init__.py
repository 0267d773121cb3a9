"""A metric grades completions against references. `eval`, sft's evaluation and rewards share them."""
