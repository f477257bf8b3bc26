"""LFM2, dense and MoE."""
