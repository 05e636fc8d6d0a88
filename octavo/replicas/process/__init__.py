"""An engine in a process of its own. No Ray."""
