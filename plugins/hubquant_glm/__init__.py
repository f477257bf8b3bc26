"""GLM-4 MoE."""
