"""The plugin kit: writes a package for a new architecture, and checks an architecture."""
