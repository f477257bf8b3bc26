"""Several conversions of one source: the rungs of a ladder, or the trials of a search for the smallest."""
