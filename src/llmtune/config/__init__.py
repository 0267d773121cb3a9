"""Settings: their names, types, older spellings and files."""
