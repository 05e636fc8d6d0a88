"""What a timed run of some jobs gives, whichever engine ran them."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from octavo.bench.workloads import Job

Output = Sequence[float]  # a job's new token ids, or the logprobs of its prompt

# The fastest sizes found for the baselines on a small CPU.
_GENERATION_BATCH = 16
_SCORING_BATCH = 4


class Timed(NamedTuple):
    seconds: float  # without set-up
    outputs: list[Output]  # one per job


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def run_in_batches(run: Callable[[list[Job]], list[Output]], jobs: list[Job]) -> Timed:
    """For an engine with static batches. Each holds jobs with similar output lengths."""
    size = _GENERATION_BATCH if jobs[0].new_tokens else _SCORING_BATCH
    order = sorted(range(len(jobs)), key=lambda index: jobs[index].new_tokens)
    outputs: dict[int, Output] = {}
    start = time.perf_counter()
    for first in range(0, len(order), size):
        indices = order[first : first + size]
        batch = [jobs[index] for index in indices]
        outputs.update(zip(indices, run(batch), strict=True))
    seconds = time.perf_counter() - start
    return Timed(seconds, [outputs[index] for index in range(len(jobs))])
