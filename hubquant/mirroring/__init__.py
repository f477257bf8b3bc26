"""Decides what a mirror has to do."""
