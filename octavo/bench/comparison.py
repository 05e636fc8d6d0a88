"""Times one contender on one workload, in a process of its own, and compares its outputs."""

import multiprocessing
import resource
import statistics
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from random import Random

import numpy as np

from octavo.bench.workloads import WORKLOADS, Job

_LOGPROB_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Measurement:
    workload: str
    contender: str
    seconds: float
    ratio: float  # its time over Octavo's
    num_agreeing: int  # jobs whose output is Octavo's
    peak_bytes: int  # resident, weights and KV cache included
    outputs: list[Sequence[float]]


def contenders_for(workload: str) -> list[str]:
    # transformers' continuous batching can neither score a prompt nor run an encoder.
    batching = [] if workload in ("choices", "seq2seq") else ["transformers batching"]
    return ["octavo", "transformers generate", *batching]


def measure(
    workload: str,
    contender: str,
    model: str | None,
    seed: int,
    repeats: int,
    ours: Measurement | None,
) -> Measurement:
    jobs = WORKLOADS[workload].jobs(Random(seed))
    # A fresh process inherits no threads or memory from the contender before it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        run = pool.submit(_run, contender, model or WORKLOADS[workload].model, jobs, repeats)
        seconds, outputs, peak_bytes = run.result()
    pairs = zip(outputs, ours.outputs if ours else outputs, strict=True)
    num_agreeing = sum(
        len(a) == len(b) and np.allclose(a, b, rtol=0, atol=_LOGPROB_TOLERANCE) for a, b in pairs
    )
    ratio = seconds / ours.seconds if ours else 1.0
    return Measurement(workload, contender, seconds, ratio, num_agreeing, peak_bytes, outputs)


def _run(
    contender: str, model: str, jobs: list[Job], repeats: int
) -> tuple[float, list[Sequence[float]], int]:
    from octavo.bench.contenders import load

    run = load(contender, model)
    run([Job(jobs[0].prompt[:16], min(jobs[0].new_tokens, 4))])  # warm-up
    runs = [run(jobs) for _ in range(repeats)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    return statistics.median(seconds for seconds, _ in runs), runs[0][1], peak
