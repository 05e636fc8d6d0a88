"""Other engines, which `octavo bench` runs if they are installed."""
