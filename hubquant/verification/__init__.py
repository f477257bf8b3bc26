"""Proves that an output folder is whole, and that it is its source's."""
