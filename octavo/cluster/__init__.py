"""Many replicas behind one endpoint: routing, protocols and configuration."""
