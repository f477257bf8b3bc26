"""Checks of an architecture, for pytest."""
