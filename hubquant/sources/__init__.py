"""Checkpoints to read from: a folder, or a Hub repo pinned to one commit."""
