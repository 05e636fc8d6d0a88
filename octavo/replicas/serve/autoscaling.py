"""How many replicas a model needs. This runs in Serve's controller, which adds the delays."""

from typing import Any

from ray.serve.config import AutoscalingContext


class ScalingPolicy:
    def __init__(self, target_queued_tokens: int, target_kv_usage: float) -> None:
        self._targets = {"queued_tokens": target_queued_tokens, "kv_usage": target_kv_usage}

    def __call__(self, context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
        """Enough that none of queued tokens, KV use and requests is above its target."""
        if not context.total_num_requests:
            return 0, {}
        measured = context.aggregated_metrics or {}
        assert context.config is not None
        num_feeds = sum(measured.get("feeds", {}).values())  # Serve counts them as requests
        num_requests = max(context.total_num_requests - num_feeds, min(num_feeds, 1))
        num_replicas = num_requests / context.config.target_ongoing_requests
        for name, target in self._targets.items():
            total = sum(measured.get(name, {}).values())
            num_replicas = max(num_replicas, total / target)
        return num_replicas, {}
