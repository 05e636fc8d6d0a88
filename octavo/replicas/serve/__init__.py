"""An engine process as a Ray Serve replica."""
