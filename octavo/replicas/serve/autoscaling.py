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
        needs = [sum(measured.get(name, {}).values()) / t for name, t in self._targets.items()]
        assert context.config is not None
        return max(*needs, context.total_num_requests / context.config.target_ongoing_requests), {}
