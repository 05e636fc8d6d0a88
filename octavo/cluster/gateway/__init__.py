"""The deployment that clients reach: admission, failover and metrics."""
