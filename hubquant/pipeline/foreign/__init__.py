"""Reads the quantized models of any tool, to measure them against their source."""
