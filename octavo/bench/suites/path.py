"""The CPU time that a request and a streamed token cost on their way, in each kind of process."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from random import Random
from statistics import median

import psutil

from octavo.bench.idle_engine import idle_engines
from octavo.bench.load import LoadResult, Target, run_load
from octavo.bench.server import Server, serving
from octavo.bench.workloads import DECODER, Job, random_tokens
from octavo.engine.errors import EngineError

_STREAMS = 32
_PROMPT_TOKENS = 32
_SHORT_TOKENS = 4
_LONG_TOKENS = 400
# By the first of these that a process's command line has. The rest is Ray and its launcher.
# `measure` also takes a server behind Serve's proxy.
_ROLES = {"Proxy": "proxy", "Gateway": "gateway", "ServeReplica": "replica", "octavo.": "engine"}


def serving_path(model: str = DECODER, requests: int = 1000, seed: int = 0) -> Iterator[str]:
    with idle_engines(), serving(model) as server:
        yield from measure(server, requests, Random(seed))


def measure(server: Server, num_requests: int, rng: Random) -> Iterator[str]:
    _load(server, rng, 2 * _STREAMS, _SHORT_TOKENS)  # warms it up
    result, seconds = _load(server, rng, num_requests, _SHORT_TOKENS)
    yield f"A short request: {_milliseconds(seconds, num_requests)}"

    result, seconds = _load(server, rng, _STREAMS, _LONG_TOKENS)
    yield f"A streamed token: {_milliseconds(seconds, _STREAMS * _LONG_TOKENS)}"
    gaps = result.latencies_ms()["between_chunks"]
    per_chunk = (
        _STREAMS * _LONG_TOKENS / sum(len(timeline.chunk_times) for timeline in result.timelines)
    )
    yield f"A chunk has {per_chunk:.2f} tokens, and the median gap is {median(gaps):.0f} ms"


def _load(
    server: Server, rng: Random, count: int, new_tokens: int
) -> tuple[LoadResult, Counter[str]]:
    """With the seconds of CPU that it took."""
    jobs = [Job(random_tokens(rng, _PROMPT_TOKENS), new_tokens) for _ in range(count)]
    before = _cpu_seconds(server)
    result = asyncio.run(run_load(Target(server.url), jobs, concurrency=_STREAMS))
    for timeline in result.timelines:
        if timeline.error:
            raise EngineError(f"a request failed: {timeline.error}")
    return result, _cpu_seconds(server) - before


def _cpu_seconds(server: Server) -> Counter[str]:
    seconds: Counter[str] = Counter()
    for process in [psutil.Process(server.pid), *server.processes()]:
        with suppress(psutil.NoSuchProcess):
            command = " ".join(process.cmdline()[:5])
            role = next((role for word, role in _ROLES.items() if word in command), "Ray")
            seconds[role] += sum(process.cpu_times()[:2])
    return seconds


def _milliseconds(seconds: Counter[str], count: int) -> str:
    parts = ", ".join(f"{role} {1000 * own / count:.3f}" for role, own in seconds.most_common())
    return f"{1000 * seconds.total() / count:.3f} ms of CPU ({parts})"
