"""Plain values that every stage shares. Nothing here reads a file or the network."""
