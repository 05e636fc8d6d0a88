"""Who runs in each step, and in which blocks. No torch."""
