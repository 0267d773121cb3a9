"""Formats recognise a record's columns, and read it as a chat or a preference."""
