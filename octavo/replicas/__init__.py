"""One engine as a service."""
