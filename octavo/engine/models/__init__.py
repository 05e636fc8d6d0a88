"""One family per file."""
