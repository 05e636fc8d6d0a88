"""The plain-torch backend: slow and obvious. The tuned backends are tested against it."""
