"""Which blocks hold whose KV, and the prefix cache over them. No torch."""
