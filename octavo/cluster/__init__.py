"""Many replicas behind one endpoint."""
