"""The real routing policy at any fleet size, on a trace or on chats with skewed system prompts."""

import time
from collections.abc import Iterator
from pathlib import Path
from random import Random
from statistics import median

from octavo.bench.simulation import traffic
from octavo.bench.simulation.fleet import Fleet
from octavo.bench.trace import read_trace
from octavo.bench.workloads import random_tokens
from octavo.cluster.routing.info import RoutingInfo
from octavo.cluster.routing.policy import RoutingPolicy, Strategy
from octavo.engine.errors import ConfigError
from octavo.engine.request import Request
from octavo.engine.sampling_params import SamplingParams

_CHAT_SECONDS = 90
_CHAT_CACHE_TOKENS = 2**16
_TRACE_CACHE_TOKENS = 2**19


def simulate(
    trace: Path | None = None,
    speed: float = 1,
    replicas: int = 256,
    cache_tokens: int | None = None,
    routing: Strategy = "prefix",
    seed: int = 0,
) -> Iterator[str]:
    if trace is not None:
        sent = traffic.traced(read_trace(Path(trace)), speed)
        cache_tokens = cache_tokens or _TRACE_CACHE_TOKENS
    elif speed == 1:
        sent = traffic.chats(replicas, _CHAT_SECONDS, seed)
        cache_tokens = cache_tokens or _CHAT_CACHE_TOKENS
    else:
        raise ConfigError("--speed needs --trace")
    fleet = Fleet(sent, replicas, cache_tokens, routing)
    for name, value in fleet.run().items():
        yield f"{name}: {value:.3g}"
    yield f"decision_ms: {_decision_ms(fleet.policy, Random(seed)):.2f}"


def _decision_ms(policy: RoutingPolicy, rng: Random) -> float:
    """The median for 4,000 tokens: hashing, ranking and recording."""
    times = []
    for _ in range(200):
        request = Request("", random_tokens(rng, 4000), SamplingParams(), seed=0)
        start = time.perf_counter()
        routing = RoutingInfo(request, block_size=16)
        policy.dispatch(routing, policy.rank(routing)[0])
        policy.end(routing)
        times.append(time.perf_counter() - start)
    return 1000 * median(times)
