"""What serving costs, and whether a server stays clean under abuse. For docs/performance.md.

python scripts/measure_serving.py overhead | soak [MODEL]
"""

import asyncio
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from random import Random
from statistics import median
from typing import Any

import aiohttp
import psutil

from octavo.bench.load import Target, run_load
from octavo.bench.workloads import WORKLOADS, Job

ROUNDS = 3
SOAK_REQUESTS, SOAK_CONCURRENCY = 5000, 64
INVALID: list[dict[str, Any]] = [
    {"prompt": ""},
    {"prompt": [-1]},
    {"n": 0},
    {"temperature": "hot"},
    {"guided_regex": "("},
]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def serving(model: str, *flags: str) -> Iterator[tuple[str, psutil.Process]]:
    port = free_port()
    command = [sys.executable, "-m", "octavo", "serve", model, "--port", str(port), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout and server.stdout.readline()  # noqa: PT018
            yield f"http://127.0.0.1:{port}", psutil.Process(server.pid)
        finally:
            server.terminate()


def overhead(model: str) -> None:
    from octavo import LLM
    from octavo.bench.baselines import run_octavo

    llm, rng = LLM(model), Random(0)
    with serving(model) as (url, _):
        asyncio.run(run_load(Target(url), [Job([1, 2], 8)] * 8))
        shares = []
        for _ in range(ROUNDS):
            jobs = WORKLOADS["mixed"].jobs(rng)
            alone, served = run_octavo(llm, jobs)[0], asyncio.run(run_load(Target(url), jobs))
            assert not served.summary()["errors"]
            shares.append(alone / served.seconds)
            print(f"mixed: {alone:.2f} s in process, {served.seconds:.2f} s streamed", flush=True)
        delays = []
        for _ in range(30):
            jobs = [Job(rng.choices(range(100, 200), k=32), 1)]
            alone = run_octavo(llm, jobs)[0]
            time.sleep(0.1)
            delays.append(asyncio.run(run_load(Target(url), jobs)).traces[0].chunk_times[0] - alone)
            time.sleep(0.1)
    print(f"{median(shares):.0%} of the throughput")
    print(f"A first token comes {1000 * median(delays):.1f} ms later")


async def one_request(session: aiohttp.ClientSession, url: str, rng: Random) -> str:
    """Returns its kind, or raises if the outcome is not the right one."""
    kind = rng.choices(["whole", "stream", "choice", "invalid", "leaves"], [3, 4, 1, 1, 1])[0]
    count, samples = rng.randint(1, 16), rng.randint(1, 3)
    body: dict[str, Any] = {
        "prompt": rng.choices(range(1, 200), k=rng.randint(1, 48)),
        "max_tokens": {"leaves": 200, "choice": 8}.get(kind, count),
        "n": samples,
        "logprobs": rng.choice([None, 2]),
        "stream": kind in ("stream", "leaves"),
        "stream_options": {"include_usage": True},
    }
    body |= {"guided_choice": ["yes", "no"]} if kind == "choice" else {"ignore_eos": True}
    body |= rng.choice(INVALID) if kind == "invalid" else {}
    async with session.post(f"{url}/v1/completions", json=body) as response:
        assert response.status == (400 if kind == "invalid" else 200), await response.text()
        if kind == "leaves":
            response.close()
        elif kind == "choice":
            assert {c["text"] for c in (await response.json())["choices"]} <= {"yes", "no"}
        elif kind != "invalid":
            assert f'"completion_tokens":{count * samples},' in (text := await response.text())
            assert text.endswith("[DONE]\n\n") == (kind == "stream")
    return kind


async def soak_server(url: str, server: psutil.Process) -> None:
    async def work(seeds: Iterator[int]) -> None:
        for seed in seeds:
            kinds[await one_request(session, url, Random(seed))] += 1

    kinds = Counter[str]()
    async with aiohttp.ClientSession() as session:
        for first in range(0, SOAK_REQUESTS, 1000):
            seeds = iter(range(first, first + 1000))
            await asyncio.gather(*(work(seeds) for _ in range(SOAK_CONCURRENCY)))
            memory = sum(p.memory_full_info().pss for p in server.children(recursive=True))
            print(f"{kinds.total():,} requests: {memory / 1e6:.0f} MB", flush=True)
        await asyncio.sleep(4)  # until the replicas' figures are fresh
        metrics = await (await session.get(f"{url}/metrics")).text()
    held = "num_requests_running num_requests_waiting kv_cache_usage_perc queued_tokens".split()
    print(dict(kinds))
    for name in [*held, "requests_failed_total"]:
        print(
            name, sum(map(float, re.findall(rf"^octavo:{name}{{.* (.+)$", metrics, re.MULTILINE)))
        )


def soak(model: str) -> None:
    with serving(model, "--num-kv-blocks", "1024") as (url, server):
        asyncio.run(soak_server(url, server))


if __name__ == "__main__":
    measure = {"overhead": overhead, "soak": soak}[sys.argv[1]]
    measure(sys.argv[2] if sys.argv[2:] else WORKLOADS["mixed"].model)
