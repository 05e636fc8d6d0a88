"""Prefix routing against the other strategies, on two real replicas."""

import asyncio
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import aiohttp

from octavo.bench.server import serving
from octavo.bench.workloads import random_tokens
from octavo.cluster.config.serve_file import IMPORT_PATH

_PREFIX_LENGTH = 512
_TAIL_LENGTH = 8
_NEW_TOKENS = 8
_BLOCK_SIZE = 16
_CACHED_PREFIXES = 9  # in each replica: about half of those of `spread`


class _Traffic(NamedTuple):
    name: str
    num_prefixes: int
    baseline: str  # the strategy that prefix routing is compared with


_TRAFFIC = (_Traffic("spread", 16, "round_robin"), _Traffic("hot", 1, "least_loaded"))


def compare_strategies(
    model: str = "openai-community/gpt2", requests: int = 96, concurrency: int = 8, seed: int = 0
) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "serve.yaml")
        config.write_text(json.dumps(_serve_file(model)))  # JSON is YAML
        with serving("--config", str(config)) as server:
            for traffic in _TRAFFIC:
                yield from _compare(server.url, traffic, requests, concurrency, seed)


def _serve_file(model: str) -> dict[str, Any]:
    """One served model per strategy, so that the runs can take turns. The others are idle."""
    engine = {
        "device": "cpu",
        "block_size": _BLOCK_SIZE,
        "num_kv_blocks": _CACHED_PREFIXES * _PREFIX_LENGTH // _BLOCK_SIZE,
        "skip_tokenizer_init": True,
    }
    common = {"model": model, "replicas": 2, "cpus_per_replica": 1, "engine": engine}
    strategies = ["prefix", *(traffic.baseline for traffic in _TRAFFIC)]
    models = [common | {"served_model_name": name, "routing": name} for name in strategies]
    return {"applications": [{"import_path": IMPORT_PATH, "args": {"models": models}}]}


def _compare(
    url: str, traffic: _Traffic, requests: int, concurrency: int, seed: int
) -> Iterator[str]:
    """Each strategy runs twice. Each round has new prompts, so that both start cold."""
    strategies = ["prefix", traffic.baseline]
    rates = defaultdict(list)
    for round_seed in (2 * seed, 2 * seed + 1):
        prompts = _prompts(traffic, requests, round_seed)
        for strategy in strategies:
            rate, cached = asyncio.run(_send(url, strategy, prompts, concurrency))
            rates[strategy].append(rate)
            yield f"{traffic.name}, {strategy}: {rate:.2f} requests a second, {cached:.0%} cached"
        strategies.reverse()  # so that a drift in the machine's speed favours neither
    ratio = sum(rates["prefix"]) / sum(rates[traffic.baseline])
    yield f"{traffic.name}: prefix is {ratio:.2f}x {traffic.baseline}"


def _prompts(traffic: _Traffic, count: int, seed: int) -> list[list[int]]:
    rng = Random(f"{traffic.name} {seed}")
    prefixes = [random_tokens(rng, _PREFIX_LENGTH) for _ in range(traffic.num_prefixes)]
    return [rng.choice(prefixes) + random_tokens(rng, _TAIL_LENGTH) for _ in range(count)]


async def _send(
    url: str, model: str, prompts: list[list[int]], concurrency: int
) -> tuple[float, float]:
    """Returns the requests a second, and the share of prompt tokens that were cached."""
    settings = {"model": model, "max_tokens": _NEW_TOKENS, "ignore_eos": True, "temperature": 0}
    unsent = iter(prompts)
    cached_shares: list[float] = []

    async def client() -> None:
        for prompt in unsent:
            body = settings | {"prompt": prompt}
            async with session.post(f"{url}/v1/completions", json=body) as response:
                reply = await response.json()
            num_cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            cached_shares.append(num_cached / len(prompt))

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(concurrency)))
        seconds = time.perf_counter() - start
    return len(prompts) / seconds, statistics.mean(cached_shares)
