"""Whether a server stays correct and lean under mixed, invalid and abandoned requests."""

import asyncio
import json
import re
import time
from collections import Counter
from collections.abc import Iterator
from random import Random
from typing import Any

import aiohttp

from octavo.bench.server import serving
from octavo.bench.workloads import DECODER
from octavo.engine.errors import EngineError

_REQUESTS_PER_REPORT = 1000
_METRICS_DELAY_S = 4  # until the replicas' figures are fresh
_KINDS = {"whole": 3, "stream": 4, "choice": 1, "invalid": 1, "abandoned": 1}  # with their weights
_CHOICES = ["yes", "no"]
_INVALID_FIELDS: list[dict[str, Any]] = [
    {"prompt": ""},
    {"prompt": [-1]},
    {"n": 0},
    {"temperature": "hot"},
    {"guided_regex": "("},
]
_ZERO_AFTERWARDS = (
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
    "queued_tokens",
    "requests_failed_total",
)


def soak(model: str = DECODER, requests: int = 5000, concurrency: int = 64) -> Iterator[str]:
    """Stops at the first request that has the wrong outcome."""
    kinds = Counter[str]()
    with serving(model, "--num-kv-blocks", "1024") as server:
        for first in range(0, requests, _REQUESTS_PER_REPORT):
            seeds = range(first, min(first + _REQUESTS_PER_REPORT, requests))
            kinds += asyncio.run(send_requests(server.url, seeds, concurrency))
            memory = sum(process.memory_full_info().pss for process in server.processes())
            yield f"{kinds.total():,} requests: {memory / 1e6:.0f} MB"
        time.sleep(_METRICS_DELAY_S)
        metrics = asyncio.run(_get(f"{server.url}/metrics"))
    yield ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
    for name in _ZERO_AFTERWARDS:
        values = re.findall(rf"^octavo:{name}{{.* (.+)$", metrics, re.MULTILINE)
        yield f"{name}: {sum(map(float, values)):g}"


async def send_requests(url: str, seeds: range, concurrency: int) -> Counter[str]:
    """One request per seed. Returns how many there were of each kind."""
    kinds = Counter[str]()
    unsent = iter(seeds)

    async def client() -> None:
        for seed in unsent:
            rng = Random(seed)
            [kind] = rng.choices(list(_KINDS), list(_KINDS.values()))
            await _send(session, url, kind, _body(kind, rng))
            kinds[kind] += 1

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(client() for _ in range(concurrency)))
    return kinds


def _body(kind: str, rng: Random) -> dict[str, Any]:
    max_tokens = rng.randint(1, 16)
    num_samples = rng.randint(1, 3)
    body: dict[str, Any] = {
        "prompt": rng.choices(range(1, 200), k=rng.randint(1, 48)),
        "max_tokens": max_tokens,
        "n": num_samples,
        "logprobs": rng.choice([None, 2]),
        "stream": kind in ("stream", "abandoned"),
        "stream_options": {"include_usage": True},
    }
    if kind == "choice":
        return body | {"guided_choice": _CHOICES, "max_tokens": 8}
    body["ignore_eos"] = True
    if kind == "abandoned":
        body["max_tokens"] = 200
    elif kind == "invalid":
        body |= rng.choice(_INVALID_FIELDS)
    return body


async def _send(session: aiohttp.ClientSession, url: str, kind: str, body: dict[str, Any]) -> None:
    async with session.post(f"{url}/v1/completions", json=body) as response:
        if kind == "abandoned" and response.status == 200:
            response.close()
            return
        text = await response.text()
    if not _is_right(kind, body, response.status, text):
        raise EngineError(f"{body} got the wrong reply: {response.status} {text}")


def _is_right(kind: str, body: dict[str, Any], status: int, text: str) -> bool:
    if kind == "invalid":
        return status == 400
    if status != 200:
        return False
    if kind == "choice":
        return all(choice["text"] in _CHOICES for choice in json.loads(text)["choices"])
    num_tokens = body["max_tokens"] * body["n"]
    is_stream = text.endswith("[DONE]\n\n")
    return f'"completion_tokens":{num_tokens},' in text and is_stream == body["stream"]


async def _get(url: str) -> str:
    async with aiohttp.request("GET", url, raise_for_status=True) as response:
        return await response.text()
