"""Finds and decodes the images of records, and has a model's own processor turn them into inputs."""
