"""Runs a model one layer at a time in transformers, to calibrate, measure and evaluate."""
