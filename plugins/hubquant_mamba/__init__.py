"""Hybrids of Mamba 2 and attention."""
