"""The measurements of docs/performance.md, behind `octavo bench --suite`.

A suite is a function that yields the lines of its report as it measures them. Its parameters are
named after the flags that it takes, and default to what the page was measured with.
"""

import pkgutil
from collections.abc import Callable, Iterator

Suite = Callable[..., Iterator[str]]

# Named rather than imported, since most of them load torch or gRPC.
SUITES = {
    "scheduler": "engine:scheduler",
    "sampling": "engine:sampling",
    "growth": "engine:growth",
    "startup": "engine:startup",
    "features": "features:features",
    "experts": "experts:experts",
    "hybrids": "hybrids:hybrids",
    "drafts": "drafts:drafts",
    "offloading": "offloading:offloading",
    "pooling": "pooling:pooling",
    "quantization": "quantization:quantization",
    "updates": "rl:updates",
    "serving": "serving:overhead",
    "serving-path": "path:serving_path",
    "soak": "soak:soak",
    "stalls": "stalls:stalls",
    "fairness": "fairness:fairness",
    "routing": "routing:compare_strategies",
    "routing-simulation": "simulation:simulate",
    "batch": "batch:throughput",
    "batch-cache": "batch:cache_hits",
    "batch-scale": "batch:scale",
}


def load_suite(name: str) -> Suite:
    suite: Suite = pkgutil.resolve_name(f"{__name__}.{SUITES[name]}")
    return suite
