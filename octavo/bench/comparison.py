"""Times baselines on one workload, in turns and each in its own process, and compares outputs."""

import multiprocessing
import resource
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from random import Random
from typing import Any

import numpy as np

from octavo.bench.workloads import WORKLOADS, Job

PEERS = ("ctranslate2", "transformers generate", "transformers batching")

_LOGPROB_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Measurement:
    workload: str
    contender: str  # its name in `--json`
    seconds: float  # the median
    ratio: float  # its time over Octavo's
    floor_share: float  # the hardware's least time over its own
    num_agreeing: int  # jobs whose output is Octavo's
    num_jobs: int
    peak_bytes: int  # resident, weights and KV cache included


def measure(
    workload: str, peers: Sequence[str], model: str | None, seed: int, repeats: int
) -> list[Measurement]:
    model, jobs = model or WORKLOADS[workload].model, WORKLOADS[workload].jobs(Random(seed))
    # transformers' continuous batching can neither score a prompt nor run an encoder.
    unable = "transformers batching" if workload in ("choices", "seq2seq") else None
    runs: dict[str, list[Any]] = {name: [] for name in ("octavo", *peers) if name != unable}
    with ExitStack() as stack:
        # A process of its own inherits no threads or memory from another baseline.
        context = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in runs}
        for _ in range(repeats):
            for name, pool in pools.items():
                runs[name].append(pool.submit(_run, name, model, jobs).result())
        floor = pools["octavo"].submit(_floor, model, jobs).result()
    seconds = {name: statistics.median(run[0] for run in own) for name, own in runs.items()}
    return [
        Measurement(
            workload,
            name,
            seconds[name],
            seconds[name] / seconds["octavo"],
            floor / seconds[name],
            sum(map(_agree, own[0][1], runs["octavo"][0][1])),
            len(jobs),
            own[-1][2],
        )
        for name, own in runs.items()
    ]


def _agree(a: Sequence[float], b: Sequence[float]) -> bool:
    return len(a) == len(b) and np.allclose(a, b, rtol=0, atol=_LOGPROB_TOLERANCE)


def _run(baseline: str, model: str, jobs: list[Job]) -> tuple[float, list[Sequence[float]], int]:
    seconds, outputs = _warm(baseline, model, jobs[0].new_tokens > 0)(jobs)
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, outputs, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


@cache
def _warm(baseline: str, model: str, generates: bool) -> Callable[[list[Job]], Any]:
    from octavo.bench.baselines import load

    run = load(baseline, model)
    run([Job(list(range(100, 116)), 4 * generates)])
    return run


def _floor(model: str, jobs: list[Job]) -> float:
    from octavo.bench.floor import floor_seconds

    return floor_seconds(model, jobs)
