"""Times Octavo and its baselines on one workload, in turns, and compares their outputs."""

import multiprocessing
import resource
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cache
from random import Random
from typing import Any, NamedTuple

import numpy as np

from octavo.bench.timing import Output, Timed
from octavo.bench.workloads import WORKLOADS, Job

# By the name that `--peer` takes.
BASELINES = {
    "ctranslate2": "ctranslate2",
    "generate": "transformers generate",
    "batching": "transformers batching",
}

# transformers' continuous batching can neither score a prompt nor run an encoder.
_CANNOT_RUN = {("transformers batching", "choices"), ("transformers batching", "seq2seq")}
_LOGPROB_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Measurement:
    workload: str
    engine: str  # "octavo", or a baseline
    seconds: float  # the median
    ratio: float  # its time over Octavo's
    floor_share: float  # the hardware's least time over its own
    num_agreeing: int  # jobs whose output is Octavo's
    num_jobs: int
    peak_bytes: int  # resident, weights and KV cache included

    def to_json(self) -> dict[str, Any]:
        """Users' scripts know the engine as "contender"."""
        fields = asdict(self)
        return {"workload": fields.pop("workload"), "contender": fields.pop("engine"), **fields}


class _Run(NamedTuple):
    seconds: float
    outputs: list[Output]
    peak_bytes: int


def measure(
    workload: str, baselines: Sequence[str], model: str | None, seed: int, repeats: int
) -> list[Measurement]:
    """Octavo's comes first."""
    model = model or WORKLOADS[workload].model
    jobs = WORKLOADS[workload].jobs(Random(seed))
    engines = [name for name in ("octavo", *baselines) if (name, workload) not in _CANNOT_RUN]
    runs: dict[str, list[_Run]] = {engine: [] for engine in engines}
    with ExitStack() as stack:
        processes = {engine: stack.enter_context(fresh_process()) for engine in runs}
        for _ in range(repeats):
            for engine, process in processes.items():
                runs[engine].append(process.submit(_run, engine, model, jobs).result())
        floor_s = processes["octavo"].submit(_floor, model, jobs).result()

    octavo_s = _median_seconds(runs["octavo"])
    octavo_outputs = runs["octavo"][0].outputs
    measurements = []
    for engine, own_runs in runs.items():
        seconds = _median_seconds(own_runs)
        measurement = Measurement(
            workload=workload,
            engine=engine,
            seconds=seconds,
            ratio=seconds / octavo_s,
            floor_share=floor_s / seconds,
            num_agreeing=sum(map(_agree, own_runs[0].outputs, octavo_outputs)),
            num_jobs=len(jobs),
            peak_bytes=own_runs[-1].peak_bytes,
        )
        measurements.append(measurement)
    return measurements


def fresh_process() -> ProcessPoolExecutor:
    """One that inherits no threads or memory from an earlier run."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def peak_resident_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _median_seconds(runs: list[_Run]) -> float:
    return statistics.median(run.seconds for run in runs)


def _agree(a: Output, b: Output) -> bool:
    return len(a) == len(b) and np.allclose(a, b, rtol=0, atol=_LOGPROB_TOLERANCE)


# The rest runs in the engines' processes. Only they import torch.


def _run(engine: str, model: str, jobs: list[Job]) -> _Run:
    run = _warm_engine(engine, model, generates=jobs[0].new_tokens > 0)
    timed = run(jobs)
    return _Run(timed.seconds, timed.outputs, peak_resident_bytes())


@cache
def _warm_engine(engine: str, model: str, generates: bool) -> Callable[[list[Job]], Timed]:
    from octavo.bench.engines import load

    run = load(engine, model)
    run([Job(list(range(100, 116)), 4 if generates else 0)])
    return run


def _floor(model: str, jobs: list[Job]) -> float:
    from octavo.bench.floor import floor_seconds

    return floor_seconds(model, jobs)
