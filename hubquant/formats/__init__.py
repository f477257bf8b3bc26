"""Output formats. Each is a plugin in a folder of its own."""
