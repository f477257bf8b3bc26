"""Everything that runs the model: calibrated rounding, measuring and evaluation. Only this package imports torch."""
