"""These modules define the settings: their names, types, older spellings and files."""
