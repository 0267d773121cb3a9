"""The workflow and the trainer that every stage shares."""
