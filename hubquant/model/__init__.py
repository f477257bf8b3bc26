"""A model in its own terms: its tensors, their roles and its bit rules. Nothing here reads a file."""
