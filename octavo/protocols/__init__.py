"""Translation only: to `Request`, and from `Delta`."""
