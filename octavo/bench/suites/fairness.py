"""What one caller's large call costs another, on a real server with one replica."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from itertools import pairwise
from random import Random
from statistics import median

import aiohttp

from octavo.bench.server import serving
from octavo.bench.workloads import DECODER, random_tokens

_LARGE_CALLS = [(16, 64), (600, 1)]  # tokens in and out: the first fills rows, the second steps
_SATURATING_CALLS = [(8, 16), (16, 32)]
_SHORT_CALL = (16, 4)
_NUM_SHORT_CALLS = 8
_WARM_UP_S = 10
_WINDOW_S = 60
_NUM_COMPARED = 16  # of a large call's prompts, which run again alone


class _Call:
    """One streamed, greedy call of random prompts."""

    def __init__(self, prompts: list[list[int]], new_tokens: int) -> None:
        self.prompts = prompts
        self.new_tokens = new_tokens
        self.outputs: dict[int, list[int]] = defaultdict(list)  # by prompt
        self.times: list[float] = []  # of each token, since it was sent

    @classmethod
    def random(cls, rng: Random, count: int, shape: tuple[int, int]) -> "_Call":
        length, new_tokens = shape
        return cls([random_tokens(rng, length) for _ in range(count)], new_tokens)

    async def run(self, session: aiohttp.ClientSession) -> "_Call":
        body = {"prompt": self.prompts, "max_tokens": self.new_tokens, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True, "stream": True}
        body["cache_salt"] = str(time.time_ns())  # or a repeat would be faster
        start = time.perf_counter()
        async with session.post("/v1/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    for choice in json.loads(line.removeprefix(b"data: "))["choices"]:
                        self.outputs[choice["index"]] += choice["token_ids"]
                        self.times += [time.perf_counter() - start] * len(choice["token_ids"])
        return self

    @asynccontextmanager
    async def in_background(self, session: aiohttp.ClientSession) -> AsyncIterator["_Call"]:
        task = asyncio.create_task(self.run(session))
        await asyncio.sleep(_WARM_UP_S)
        yield self
        if task.done():
            task.result()
        task.cancel()

    async def count_unchanged(self, session: aiohttp.ClientSession) -> tuple[int, int]:
        """Of its first outputs: how many equal those of an idle server, and how many there are."""
        indices = sorted(self.outputs)[:_NUM_COMPARED]
        alone = await _Call([self.prompts[i] for i in indices], self.new_tokens).run(session)
        outputs = [self.outputs[index] for index in indices]
        same = [each == alone.outputs[place][: len(each)] for place, each in enumerate(outputs)]
        return sum(same), len(same)


def fairness(model: str = DECODER, requests: int = 1000, seed: int = 0) -> Iterator[str]:
    rng = Random(seed)
    with serving(model) as server:
        for shape in _LARGE_CALLS:
            yield asyncio.run(_beside(server.url, _Call.random(rng, requests, shape), rng))
        calls = [_Call.random(rng, 2 * requests, shape) for shape in _SATURATING_CALLS]
        yield asyncio.run(_saturate(server.url, *calls))


async def _beside(url: str, large: _Call, rng: Random) -> str:
    async with _session(url) as session:
        idle = [_Call.random(rng, 1, _SHORT_CALL) for _ in range(_NUM_SHORT_CALLS)]
        for call in idle:
            await call.run(session)
        loaded = [_Call(call.prompts, call.new_tokens) for call in idle]
        async with large.in_background(session):
            for call in loaded:
                await asyncio.sleep(rng.random())  # so that it comes anywhere in a step
                await call.run(session)
        num_same, num_compared = await large.count_unchanged(session)

    num_same += sum(one.outputs == other.outputs for one, other in zip(idle, loaded, strict=True))
    waits = [call.times[0] for call in loaded]
    steps = [later - earlier for call in loaded for earlier, later in pairwise(call.times)]
    return (
        f"beside {len(large.prompts)} prompts of {len(large.prompts[0])} tokens in and"
        f" {large.new_tokens} out: a first token after {median(waits):.2f} s, at most"
        f" {max(waits):.2f} s; idle, {median(call.times[0] for call in idle):.2f} s;"
        f" a step takes {median(steps):.2f} s, at most {max(steps):.2f} s;"
        f" {num_same} of {num_compared + len(idle)} outputs are unchanged"
    )


async def _saturate(url: str, first: _Call, second: _Call) -> str:
    async with _session(url) as session:
        async with first.in_background(session):
            head_start = len(first.times)
            async with second.in_background(session):
                await asyncio.sleep(_WINDOW_S - _WARM_UP_S)
                counts = [len(first.times) - head_start, len(second.times)]
        unchanged = [await call.count_unchanged(session) for call in (first, second)]
    num_same, num_compared = map(sum, zip(*unchanged, strict=True))
    shares = " and ".join(f"{count / sum(counts):.1%}" for count in counts)
    return (
        f"two callers get {shares} of {sum(counts)} tokens, in the {_WINDOW_S} s after the second"
        f" comes; {num_same} of {num_compared} outputs are unchanged"
    )


def _session(url: str) -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout()  # none
    return aiohttp.ClientSession(url, raise_for_status=True, timeout=timeout, read_bufsize=2**22)
