"""Takes planned conversions from their source to a folder or to the Hub."""
