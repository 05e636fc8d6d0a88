"""What serving over HTTP costs, against the same work in process."""

import asyncio
import time
from collections.abc import Iterator
from random import Random
from statistics import median

from octavo.api.llm import LLM
from octavo.bench.engines import run_octavo
from octavo.bench.load import LoadResult, Target, run_load
from octavo.bench.server import Server, serving
from octavo.bench.workloads import DECODER, WORKLOADS, Job
from octavo.engine.errors import EngineError

_LONE_REQUESTS = 30
_SETTLE_S = 0.1  # so that one side's threads are idle before the other is timed


def overhead(model: str = DECODER, repeats: int = 3, seed: int = 0) -> Iterator[str]:
    rng = Random(seed)
    with LLM(model) as llm, serving(model) as server:
        _stream(server, [Job([1, 2], 8)] * 8)  # warms it up

        shares = []
        for _ in range(repeats):
            jobs = WORKLOADS["mixed"].jobs(rng)
            in_process_s = run_octavo(llm, jobs).seconds
            streamed_s = _stream(server, jobs).seconds
            shares.append(in_process_s / streamed_s)
            yield f"mixed: {in_process_s:.2f} s in process, {streamed_s:.2f} s streamed"
        yield f"{median(shares):.0%} of the throughput"

        delays = [_first_token_delay(llm, server, rng) for _ in range(_LONE_REQUESTS)]
        yield f"A first token comes {1000 * median(delays):.1f} ms later"


def _first_token_delay(llm: LLM, server: Server, rng: Random) -> float:
    job = Job(rng.choices(range(100, 200), k=32), 1)
    in_process_s = run_octavo(llm, [job]).seconds
    time.sleep(_SETTLE_S)
    [timeline] = _stream(server, [job]).timelines
    time.sleep(_SETTLE_S)
    return timeline.chunk_times[0] - in_process_s


def _stream(server: Server, jobs: list[Job]) -> LoadResult:
    result = asyncio.run(run_load(Target(server.url), jobs))
    for timeline in result.timelines:
        if timeline.error:
            raise EngineError(f"a request failed: {timeline.error}")
    return result
