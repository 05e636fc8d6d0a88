"""Who runs in each step. No torch."""
