"""Our own model code, and how checkpoints are read into it."""
