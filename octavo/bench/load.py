"""Load on any server with OpenAI's API, and the latencies that its clients would see."""

import asyncio
import json
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from random import Random
from typing import Any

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


@dataclass
class Trace:
    """One request. Times are seconds since it was sent."""

    chunk_times: list[float] = field(default_factory=list)
    num_tokens: int = 0
    error: str | None = None


@dataclass(frozen=True)
class LoadResult:
    seconds: float
    traces: list[Trace]

    def latencies_ms(self) -> dict[str, list[float]]:
        """A chunk may hold several tokens, so the gaps between chunks and tokens are both given."""
        first_token = []
        between_tokens = []
        between_chunks = []
        whole_request = []
        for trace in self._successes():
            times = [1000 * seconds for seconds in trace.chunk_times]
            first_token.append(times[0])
            if trace.num_tokens > 1:
                between_tokens.append((times[-1] - times[0]) / (trace.num_tokens - 1))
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
        num_tokens = sum(trace.num_tokens for trace in successes)
        latencies = self.latencies_ms()
        return {
            "requests": len(self.traces),
            "errors": dict(Counter(trace.error for trace in self.traces if trace.error)),
            "seconds": self.seconds,
            "requests_per_second": len(successes) / self.seconds,
            "output_tokens": num_tokens,
            "output_tokens_per_second": num_tokens / self.seconds,
            "latency_ms": {name: _percentiles(ms) for name, ms in latencies.items() if ms},
        }

    def _successes(self) -> list[Trace]:
        return [trace for trace in self.traces if trace.error is None]


async def run_load(
    target: Target, jobs: list[Job], rate: float | None = None, concurrency: int | None = None
) -> LoadResult:
    """Requests arrive all at once, or as a Poisson process of `rate` a second."""
    base = target.url.rstrip("/").removesuffix("/v1") + "/v1"
    route = f"{base}/chat/completions" if target.chat else f"{base}/completions"
    in_flight = asyncio.Semaphore(concurrency or len(jobs))
    arrivals = _arrival_times(len(jobs), rate)

    async def send(job: Job, arrival: float) -> Trace:
        await asyncio.sleep(arrival)
        async with in_flight:
            return await _trace(session, route, _body(job, model, target.chat))

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENCE_S),
        headers={"Authorization": f"Bearer {target.api_key}"} if target.api_key else None,
        read_bufsize=2**22,
    ) as session:
        model = target.model or await _first_model(session, base)
        start = time.perf_counter()
        traces = await asyncio.gather(*map(send, jobs, arrivals))
        return LoadResult(time.perf_counter() - start, traces)


def _percentiles(values: list[float]) -> dict[str, float]:
    return {f"p{p}": float(np.percentile(values, p)) for p in PERCENTILES}


def _arrival_times(num_requests: int, rate: float | None) -> list[float]:
    if not rate:
        return [0.0] * num_requests
    rng = Random(0)
    gaps = [rng.expovariate(rate) for _ in range(num_requests - 1)]
    return list(accumulate(gaps, initial=0.0))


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


async def _trace(session: aiohttp.ClientSession, route: str, body: dict[str, Any]) -> Trace:
    start = time.perf_counter()
    try:
        async with session.post(route, json=body) as response:
            if response.status != 200:
                text = await response.text()
                return Trace(error=f"{response.status}: {text[:_MAX_ERROR_LENGTH]}")
            return await _read_stream(response, start)
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        return Trace(error=f"{type(error).__name__}: {error}"[:_MAX_ERROR_LENGTH])


async def _read_stream(response: aiohttp.ClientResponse, start: float) -> Trace:
    chunk_times = []
    num_tokens = 0
    async for line in response.content:
        data = line.removeprefix(b"data:").strip()
        if not line.startswith(b"data:") or data == b"[DONE]":
            continue
        chunk = json.loads(data)
        if "error" in chunk:
            return Trace(error=str(chunk["error"])[:_MAX_ERROR_LENGTH])
        if any(map(_has_output, chunk.get("choices") or ())):
            chunk_times.append(time.perf_counter() - start)
        usage = chunk.get("usage") or {}
        num_tokens = usage.get("completion_tokens") or num_tokens
    if not chunk_times:
        return Trace(error="the reply was not a stream of tokens")
    return Trace(chunk_times, num_tokens or len(chunk_times))  # not every server reports usage


def _has_output(choice: dict[str, Any]) -> bool:
    """Some servers send a chat's role before its first token."""
    delta = choice.get("delta") or {}
    return bool("role" not in delta or delta.get("content") or choice.get("finish_reason"))
