"""These modules define the settings: their names, types, aliases and files."""
