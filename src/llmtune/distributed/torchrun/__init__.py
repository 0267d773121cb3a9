"""Starts the processes of `--num_processes` through torchrun. Each talks to the parent over a Unix socket."""
