"""The one loader has a module for each of its concerns."""
