"""What every entry point shares: building requests, running them as a `Call`, and their outputs."""
