"""Describes a run for people: its model card, its page and its charts."""
