"""Each command but training has a module or a folder here."""
