"""What plugin authors work with: a new package, and checks of an architecture."""
