"""Ray Serve's settings for streams. Together they cut its work per chunk to about a third."""

# Serve reads these on import, so they go in the environment of its actors.
STREAMING = {
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",  # not through Ray's object store
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),  # logits pass the default 4 MiB
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
}
