"""Measures `octavo batch` against `LLM.generate`, for docs/performance.md.

python scripts/measure_batch.py throughput | cache | scale [MODEL]
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from random import Random
from typing import Any

import psutil

from octavo.bench.workloads import WORKLOADS, Job

GREEDY = ["--temperature", "0", "--ignore-eos", "--no-detokenize"]


def run_batch(model: str, jobs: Iterable[Job], *flags: str) -> dict[str, Any]:
    """The job's summary, with its wall time and its driver's peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        with open(source := Path(folder, "in.jsonl"), "w") as file:
            for job in jobs:
                row = {"prompt_token_ids": job.prompt, "max_tokens": job.new_tokens}
                print(json.dumps(row), file=file)
        command = ["batch", str(source), f"{folder}/out.jsonl", "--model", model, "--json"]
        start, peak = time.monotonic(), 0
        driver = psutil.Popen(
            [sys.executable, "-m", "octavo", *command, *GREEDY, *flags], stdout=subprocess.PIPE
        )
        while driver.poll() is None:
            peak = max(peak, driver.memory_info().rss)
            time.sleep(0.25)
        summary: dict[str, Any] = json.load(driver.stdout)
    return summary | {"wall_seconds": time.monotonic() - start, "driver_mb": peak / 1e6}


def throughput(model: str) -> None:
    """`mixed`, with a new seed for each repeat: a repeated prompt would only hit the cache."""
    from octavo import LLM, SamplingParams

    jobs = [job for seed in range(21) for job in WORKLOADS["mixed"].jobs(Random(seed))][:1000]
    params = [
        SamplingParams(temperature=0, max_tokens=job.new_tokens, ignore_eos=True, detokenize=False)
        for job in jobs
    ]
    with LLM(model) as llm:
        start = time.monotonic()
        llm.generate([job.prompt for job in jobs], params, use_tqdm=False)
        alone = time.monotonic() - start
    batch = run_batch(model, jobs)["seconds"]
    print(f"LLM.generate {alone:.1f} s, batch {batch:.1f} s: {alone / batch:.0%} of the throughput")


def cache(model: str) -> None:
    """Shuffled groups that share 192 tokens, on two engines that hold a few prefixes each."""
    rng, groups, size, shared = Random(0), 100, 10, 192
    prefixes = [rng.choices(range(256), k=shared) for _ in range(groups)]
    jobs = [Job(prefix + rng.choices(range(256), k=12), 4) for prefix in prefixes * size]
    rng.shuffle(jobs)
    summary = run_batch(model, jobs, "--replicas", "2", "--num-kv-blocks", "128")
    best = groups * (size - 1) * shared
    print(
        f"{summary['cached_tokens']:,} of {best:,} possible: {summary['cached_tokens'] / best:.1%}"
    )


def scale(model: str) -> None:
    for count in (20_000, 200_000):
        rng = Random(0)
        summary = run_batch(model, (Job(rng.choices(range(256), k=16), 4) for _ in range(count)))
        print(
            f"{count:,} rows: {summary['wall_seconds']:.1f} s, {summary['seconds']:.1f} s of them"
            f" generating; driver {summary['driver_mb']:.0f} MB"
        )


if __name__ == "__main__":
    measure = {"throughput": throughput, "cache": cache, "scale": scale}[sys.argv[1]]
    measure(sys.argv[2] if sys.argv[2:] else WORKLOADS["mixed"].model)
