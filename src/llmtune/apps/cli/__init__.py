"""These modules implement the command line."""
