"""The five workloads on which CPU speed is stated.

All are greedy, ignore end-of-sequence, and hand every request at once to an engine whose prefix
cache is empty. A seed always gives the same jobs.
"""

import math
from collections.abc import Callable
from itertools import count
from random import Random
from typing import NamedTuple

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ORDINARY_IDS = (100, 30_000)  # ids between these are ordinary tokens in every common vocabulary
_T5_EOS = 1


class Job(NamedTuple):
    prompt: list[int]
    new_tokens: int  # 0: score the prompt instead


class Workload(NamedTuple):
    model: str
    jobs: Callable[[Random], list[Job]]

    def take(self, num_jobs: int, seed: int) -> list[Job]:
        """Jobs beyond the workload's own come from further seeds: a repeat would hit the cache."""
        jobs: list[Job] = []
        seeds = count(seed)
        while len(jobs) < num_jobs:
            jobs += self.jobs(Random(next(seeds)))
        return jobs[:num_jobs]


def warm_up_job(jobs: list[Job]) -> Job:
    """Short, of the same kind, and with no prefix of theirs."""
    return Job(list(range(100, 116)), min(jobs[0].new_tokens, 4))


def random_tokens(rng: Random, length: int) -> list[int]:
    return [rng.randrange(*ORDINARY_IDS) for _ in range(length)]


def _single(rng: Random) -> list[Job]:
    """One conversation: decode latency."""
    return [Job(random_tokens(rng, 32), 128)]


def _mixed(rng: Random) -> list[Job]:
    """Unrelated requests of uneven length: continuous batching."""
    return [_uneven(rng, []) for _ in range(48)]


def _shared_prefix(rng: Random) -> list[Job]:
    """Four long system prompts, interleaved: prefix reuse within one batch."""
    systems = [random_tokens(rng, 500) for _ in range(4)]
    return [Job(system + random_tokens(rng, rng.randint(8, 24)), 16) for system in systems * 8]


def _choices(rng: Random) -> list[Job]:
    """Few-shot multiple choice, as evaluation harnesses send it: scoring."""
    shots = random_tokens(rng, 400)
    questions = [shots + random_tokens(rng, rng.randint(24, 48)) for _ in range(8)]
    jobs = []
    for question in questions:
        for _ in range(4):
            answer = random_tokens(rng, rng.randint(2, 8))
            jobs.append(Job(question + answer, 0))
    return jobs


def _seq2seq(rng: Random) -> list[Job]:
    """Encoder-decoder requests of uneven length."""
    return [_uneven(rng, [_T5_EOS]) for _ in range(64)]


def _uneven(rng: Random, ending: list[int]) -> Job:
    prompt = random_tokens(rng, _log_uniform(rng, 16, 256))
    return Job(prompt + ending, _log_uniform(rng, 8, 128))


def _log_uniform(rng: Random, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


WORKLOADS = {
    "single": Workload(DECODER, _single),
    "mixed": Workload(DECODER, _mixed),
    "shared_prefix": Workload(DECODER, _shared_prefix),
    "choices": Workload(DECODER, _choices),
    "seq2seq": Workload("google-t5/t5-small", _seq2seq),
}
