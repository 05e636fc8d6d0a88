"""Load on any server with OpenAI's API, and the latencies that its clients would see."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from random import Random
from typing import Any, NamedTuple

import aiohttp
import numpy as np

from octavo.bench.workloads import Job
from octavo.engine.errors import ConfigError, redacted

PERCENTILES = (50, 90, 99)

_SILENCE_S = 600
_MAX_ERROR_LENGTH = 300
_WORDS = "time year people way day man thing woman life child world school state family".split()


@dataclass(frozen=True)
class Target:
    url: str
    model: str | None = None  # the first that is served
    api_key: str | None = None
    chat: bool = False  # a word for each token id, for servers that take no ids


class Arrival(NamedTuple):
    seconds: float
    make_job: Callable[[], Job]  # all of a trace's prompts would not fit in memory


@dataclass
class Timeline:
    """One request. Times are seconds since it was sent."""

    chunk_times: list[float] = field(default_factory=list)
    num_tokens: int = 0
    num_prompt_tokens: int = 0
    num_cached_tokens: int | None = None  # unless the server does not say
    error: str | None = None


@dataclass(frozen=True)
class LoadResult:
    seconds: float
    timelines: list[Timeline]

    def latencies_ms(self) -> dict[str, list[float]]:
        """A chunk may hold several tokens, so the gaps between chunks and tokens are both given."""
        first_token = []
        between_tokens = []
        between_chunks = []
        whole_request = []
        for timeline in self._successes():
            times = [1000 * seconds for seconds in timeline.chunk_times]
            first_token.append(times[0])
            if timeline.num_tokens > 1:
                between_tokens.append((times[-1] - times[0]) / (timeline.num_tokens - 1))
            between_chunks += [later - earlier for earlier, later in pairwise(times)]
            whole_request.append(times[-1])
        return {
            "first_token": first_token,
            "between_tokens": between_tokens,
            "between_chunks": between_chunks,
            "whole_request": whole_request,
        }

    def summary(self) -> dict[str, Any]:
        successes = self._successes()
        num_tokens = sum(timeline.num_tokens for timeline in successes)
        latencies = self.latencies_ms()
        return {
            "requests": len(self.timelines),
            "errors": dict(
                Counter(timeline.error for timeline in self.timelines if timeline.error)
            ),
            "seconds": self.seconds,
            "requests_per_second": len(successes) / self.seconds,
            "output_tokens": num_tokens,
            "output_tokens_per_second": num_tokens / self.seconds,
            "hit_rate": self._hit_rate(),
            "latency_ms": {name: _percentiles(ms) for name, ms in latencies.items() if ms},
        }

    def _hit_rate(self) -> float | None:
        reported = [each for each in self.timelines if each.num_cached_tokens is not None]
        num_prompt_tokens = sum(each.num_prompt_tokens for each in reported)
        if not num_prompt_tokens:
            return None
        return sum(each.num_cached_tokens or 0 for each in reported) / num_prompt_tokens

    def _successes(self) -> list[Timeline]:
        return [timeline for timeline in self.timelines if timeline.error is None]


async def run_load(target: Target, jobs: list[Job], concurrency: int | None = None) -> LoadResult:
    return await replay(target, poisson_arrivals(jobs, rate=None), concurrency)


async def replay(
    target: Target, arrivals: Sequence[Arrival], concurrency: int | None
) -> LoadResult:
    base = target.url.rstrip("/").removesuffix("/v1") + "/v1"
    route = f"{base}/chat/completions" if target.chat else f"{base}/completions"
    in_flight = asyncio.Semaphore(concurrency or len(arrivals))

    async def send(arrival: Arrival) -> Timeline:
        await asyncio.sleep(arrival.seconds)
        async with in_flight:
            return await _time(session, route, _body(arrival.make_job(), model, target.chat))

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENCE_S),
        headers={"Authorization": f"Bearer {target.api_key}"} if target.api_key else None,
        read_bufsize=2**22,
    ) as session:
        model = target.model or await _first_model(session, base)
        start = time.perf_counter()
        timelines = await asyncio.gather(*map(send, arrivals))
        return LoadResult(time.perf_counter() - start, timelines)


def _percentiles(values: list[float]) -> dict[str, float]:
    return {f"p{p}": float(np.percentile(values, p)) for p in PERCENTILES}


def poisson_arrivals(jobs: list[Job], rate: float | None) -> list[Arrival]:
    """`rate` a second, or all at once."""
    rng = Random(0)
    gaps = [rng.expovariate(rate) if rate else 0.0 for _ in jobs[1:]]
    times = accumulate(gaps, initial=0.0)
    return [Arrival(at, partial(Job, *job)) for at, job in zip(times, jobs, strict=True)]


async def _first_model(session: aiohttp.ClientSession, base: str) -> str:
    try:
        async with session.get(f"{base}/models", raise_for_status=True) as response:
            listing = await response.json()
            return str(listing["data"][0]["id"])
    except (aiohttp.ClientError, LookupError, TimeoutError, TypeError, ValueError) as error:
        raise ConfigError(redacted(f"cannot list the models at {base}: {error}", base)) from None


def _body(job: Job, model: str, chat: bool) -> dict[str, Any]:
    body: dict[str, Any] = {
        "model": model,
        "max_tokens": max(job.new_tokens, 1),
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if chat:
        text = " ".join(_WORDS[token_id % len(_WORDS)] for token_id in job.prompt)
        body["messages"] = [{"role": "user", "content": text}]
    else:
        body["prompt"] = job.prompt
        if not job.new_tokens:
            body |= {"echo": True, "logprobs": 0}
    return body


async def _time(session: aiohttp.ClientSession, route: str, body: dict[str, Any]) -> Timeline:
    start = time.perf_counter()
    try:
        async with session.post(route, json=body) as response:
            if response.status != 200:
                text = await response.text()
                return Timeline(error=f"{response.status}: {text[:_MAX_ERROR_LENGTH]}")
            return await _read_stream(response, start)
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        return Timeline(error=f"{type(error).__name__}: {error}"[:_MAX_ERROR_LENGTH])


async def _read_stream(response: aiohttp.ClientResponse, start: float) -> Timeline:
    chunk_times = []
    usage: dict[str, Any] = {}
    async for line in response.content:
        data = line.removeprefix(b"data:").strip()
        if not line.startswith(b"data:") or data == b"[DONE]":
            continue
        chunk = json.loads(data)
        if "error" in chunk:
            return Timeline(error=str(chunk["error"])[:_MAX_ERROR_LENGTH])
        if any(map(_has_output, chunk.get("choices") or ())):
            chunk_times.append(time.perf_counter() - start)
        usage = chunk.get("usage") or usage
    if not chunk_times:
        return Timeline(error="the reply was not a stream of tokens")
    return Timeline(
        chunk_times,
        num_tokens=usage.get("completion_tokens") or len(chunk_times),  # not every server says
        num_prompt_tokens=usage.get("prompt_tokens") or 0,
        num_cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
    )


def _has_output(choice: dict[str, Any]) -> bool:
    """Some servers send a chat's role before its first token."""
    delta = choice.get("delta") or {}
    return bool("role" not in delta or delta.get("content") or choice.get("finish_reason"))
