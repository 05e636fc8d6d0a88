#!/usr/bin/env python
"""Compare routing strategies on two real replicas, on a private Ray, in one run.

spread: 16 prefixes of 512 tokens, of which each replica's cache holds about half.
hot: one prefix for every request.
"""

import argparse
import asyncio
import socket
import statistics
import time
from random import Random

from octavo.cluster.local.embedded_ray import embedded_ray

NUM_PREFIXES, PREFIX_LENGTH, TAIL_LENGTH, NEW_TOKENS, CONCURRENCY = 16, 512, 8, 8, 8
CACHE_BLOCKS = (NUM_PREFIXES // 2 + 1) * PREFIX_LENGTH // 16
RIVALS = {"spread": "round_robin", "hot": "least_loaded"}


async def run(url: str, model: str, workload: str, count: int, seed: int) -> tuple[float, float]:
    """Requests a second, and the share of prompt tokens that were cached. Both start cold."""
    import aiohttp

    def tokens(length: int) -> list[int]:
        return [rng.randrange(100, 30_000) for _ in range(length)]

    rng = Random(f"{workload} {seed}")
    prefixes = [tokens(PREFIX_LENGTH) for _ in range(1 if workload == "hot" else NUM_PREFIXES)]
    prompts = iter([rng.choice(prefixes) + tokens(TAIL_LENGTH) for _ in range(count)])
    settings = {"model": model, "max_tokens": NEW_TOKENS, "ignore_eos": True, "temperature": 0}
    cached = []

    async def client(session: aiohttp.ClientSession) -> None:
        for prompt in prompts:
            async with session.post(url, json=settings | {"prompt": prompt}) as response:
                usage = (await response.json())["usage"]
            cached.append(usage["prompt_tokens_details"]["cached_tokens"] / len(prompt))

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        start = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(CONCURRENCY)))
        return count / (time.perf_counter() - start), statistics.mean(cached)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--requests", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    with embedded_ray(num_cpus=6, num_gpus=0):
        from ray import serve

        from octavo.cluster.application import build_app

        # One model per strategy, so that the runs can take turns. Those not in use are idle.
        engine = {"device": "cpu", "num_kv_blocks": CACHE_BLOCKS, "skip_tokenizer_init": True}
        common = {"model": given.model, "replicas": 2, "engine": engine}
        names = ["prefix", *RIVALS.values()]
        models = [common | {"served_model_name": name, "routing": name} for name in names]
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(build_app({"models": models}))
        url = f"http://127.0.0.1:{port}/v1/completions"
        for workload, rival in RIVALS.items():
            rates: dict[str, list[float]] = {"prefix": [], rival: []}
            for turn, name in enumerate(["prefix", rival, rival, "prefix"]):
                seed = 2 * given.seed + turn // 2
                rate, hits = asyncio.run(run(url, name, workload, given.requests, seed))
                rates[name].append(rate)
                print(f"{workload}, {name}: {rate:.2f} requests a second, {hits:.0%} cached")
            print(f"{workload}: prefix is {sum(rates['prefix']) / sum(rates[rival]):.2f}x {rival}")


if __name__ == "__main__":
    main()
