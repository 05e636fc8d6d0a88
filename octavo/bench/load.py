"""Load on any server with OpenAI's API, and the latencies that its clients would see."""

import asyncio
import json
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from random import Random
from typing import Any

import aiohttp
import numpy as np

from octavo.bench.workloads import Job
from octavo.engine.errors import ConfigError, redacted

PERCENTILES = (50, 90, 99)

_SILENCE_S = 600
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
        good = [trace for trace in self.traces if trace.error is None]
        times = [[1000 * t for t in trace.chunk_times] for trace in good]
        return {
            "first_token": [each[0] for each in times],
            "between_tokens": [
                (each[-1] - each[0]) / (trace.num_tokens - 1)
                for each, trace in zip(times, good, strict=True)
                if trace.num_tokens > 1
            ],
            "between_chunks": [b - a for each in times for a, b in pairwise(each)],
            "whole_request": [each[-1] for each in times],
        }

    def summary(self) -> dict[str, Any]:
        good = [trace for trace in self.traces if trace.error is None]
        return {
            "requests": len(self.traces),
            "errors": dict(Counter(trace.error for trace in self.traces if trace.error)),
            "seconds": self.seconds,
            "requests_per_second": len(good) / self.seconds,
            "output_tokens": (num_tokens := sum(trace.num_tokens for trace in good)),
            "output_tokens_per_second": num_tokens / self.seconds,
            "latency_ms": {
                name: {f"p{p}": float(np.percentile(values, p)) for p in PERCENTILES}
                for name, values in self.latencies_ms().items()
                if values
            },
        }


async def run_load(
    target: Target, jobs: list[Job], rate: float | None = None, concurrency: int | None = None
) -> LoadResult:
    """Requests arrive all at once, or as a Poisson process of `rate` a second."""
    base = target.url.rstrip("/").removesuffix("/v1") + "/v1"
    route = f"{base}/{'chat/' * target.chat}completions"
    seats, rng = asyncio.Semaphore(concurrency or len(jobs)), Random(0)
    arrivals = np.cumsum([0, *(rng.expovariate(rate) if rate else 0 for _ in jobs[1:])])

    async def send(job: Job, arrival: float) -> Trace:
        await asyncio.sleep(arrival)
        async with seats:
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


async def _first_model(session: aiohttp.ClientSession, base: str) -> str:
    try:
        async with session.get(f"{base}/models", raise_for_status=True) as response:
            return str((await response.json())["data"][0]["id"])
    except (aiohttp.ClientError, LookupError, TimeoutError, TypeError, ValueError) as error:
        raise ConfigError(redacted(f"cannot list the models at {base}: {error}", base)) from None


def _body(job: Job, model: str, chat: bool) -> dict[str, Any]:
    text = " ".join(_WORDS[token_id % len(_WORDS)] for token_id in job.prompt)
    prompt = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": job.prompt}
    scoring = {} if job.new_tokens or chat else {"echo": True, "logprobs": 0}
    settings = {"max_tokens": max(job.new_tokens, 1), "temperature": 0, "ignore_eos": True}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    return {"model": model, **prompt, **scoring, **settings, **streaming}


async def _trace(session: aiohttp.ClientSession, route: str, body: dict[str, Any]) -> Trace:
    trace, start = Trace(), time.perf_counter()
    try:
        async with session.post(route, json=body) as response:
            if response.status != 200:
                return Trace(error=f"{response.status}: {(await response.text())[:300]}")
            async for line in response.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    chunk = json.loads(data)
                    if "error" in chunk:
                        return Trace(error=str(chunk["error"])[:300])
                    if any(map(_has_output, chunk.get("choices") or ())):
                        trace.chunk_times.append(time.perf_counter() - start)
                    trace.num_tokens = (chunk.get("usage") or {}).get(
                        "completion_tokens"
                    ) or trace.num_tokens
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        return Trace(error=f"{type(error).__name__}: {error}"[:300])
    trace.num_tokens = trace.num_tokens or len(trace.chunk_times)
    return trace if trace.chunk_times else Trace(error="the reply was not a stream of tokens")


def _has_output(choice: dict[str, Any]) -> bool:
    """Some servers send a chat's role before its first token."""
    delta = choice.get("delta") or {}
    return bool("role" not in delta or delta.get("content") or choice.get("finish_reason"))
