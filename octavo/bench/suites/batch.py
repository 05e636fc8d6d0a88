"""`octavo batch`: its throughput against `LLM.generate`, its cache hits, and how it scales."""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from random import Random
from typing import NamedTuple

import psutil

from octavo.bench.server import OCTAVO
from octavo.bench.workloads import DECODER, WORKLOADS, Job
from octavo.engine.errors import EngineError

_GREEDY = ("--temperature", "0", "--ignore-eos", "--no-detokenize")
_SMALL_IDS = range(256)  # so that a tiny model will do


class _Summary(NamedTuple):
    generating_s: float
    wall_s: float
    cached_tokens: int
    driver_bytes: int  # at its peak


def throughput(model: str = DECODER, requests: int = 1000, seed: int = 0) -> Iterator[str]:
    """Rows of `mixed`, start-up aside."""
    from octavo.api.llm import LLM
    from octavo.bench.engines import run_octavo

    jobs = WORKLOADS["mixed"].take(requests, seed)
    with LLM(model) as llm:
        llm_s = run_octavo(llm, jobs).seconds
    batch_s = _run_batch(model, jobs).generating_s
    share = llm_s / batch_s
    yield f"LLM.generate {llm_s:.1f} s, batch {batch_s:.1f} s: {share:.0%} of the throughput"


def cache_hits(model: str = DECODER, seed: int = 0) -> Iterator[str]:
    """Shuffled groups that share a prefix, on two engines that hold a few prefixes each."""
    num_groups = 100
    group_size = 10
    prefix_length = 192
    rng = Random(seed)
    prefixes = [rng.choices(_SMALL_IDS, k=prefix_length) for _ in range(num_groups)]
    jobs = [Job(prefix + rng.choices(_SMALL_IDS, k=12), 4) for prefix in prefixes * group_size]
    rng.shuffle(jobs)
    cached = _run_batch(model, jobs, "--replicas", "2", "--num-kv-blocks", "128").cached_tokens
    possible = num_groups * (group_size - 1) * prefix_length
    yield f"{cached:,} cached tokens of {possible:,} possible: {cached / possible:.1%}"


def scale(model: str = DECODER, requests: int = 20_000, seed: int = 0) -> Iterator[str]:
    """So many short rows, and then ten times as many."""
    for num_rows in (requests, 10 * requests):
        rng = Random(seed)
        jobs = (Job(rng.choices(_SMALL_IDS, k=16), 4) for _ in range(num_rows))
        summary = _run_batch(model, jobs)
        yield (
            f"{num_rows:,} rows: {summary.wall_s:.1f} s, {summary.generating_s:.1f} s of them"
            f" generating; driver {summary.driver_bytes / 1e6:.0f} MB"
        )


def _run_batch(model: str, jobs: Iterable[Job], *flags: str) -> _Summary:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.jsonl")
        with source.open("w") as file:
            for job in jobs:
                row = {"prompt_token_ids": job.prompt, "max_tokens": job.new_tokens}
                print(json.dumps(row), file=file)
        command = [*OCTAVO, "batch", str(source), f"{folder}/out.jsonl", "--model", model]
        start = time.monotonic()
        with psutil.Popen([*command, "--json", *_GREEDY, *flags], stdout=subprocess.PIPE) as driver:
            peak_bytes = 0
            while driver.poll() is None:
                peak_bytes = max(peak_bytes, driver.memory_info().rss)
                time.sleep(0.25)
            if driver.returncode != 0:  # rows that failed would count as fast ones
                raise EngineError(f"octavo batch exited with status {driver.returncode}")
            printed = json.load(driver.stdout)
    wall_s = time.monotonic() - start
    return _Summary(printed["seconds"], wall_s, printed["cached_tokens"], peak_bytes)
