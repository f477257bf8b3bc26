"""Ways to choose the codes, and the calibration loop that runs them layer by layer."""
