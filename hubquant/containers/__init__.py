"""Kinds of weight file: their headers, and where each tensor lies."""
