"""The real routing policy over simulated replicas, on chats with skewed system prompts.

A replica prefills in order of arrival, and decodes each request at a fixed rate. Its cache is the
engine's own block pool, and its Bloom filter arrives late.
"""

import heapq
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from random import Random

import numpy as np

from octavo.cluster.routing.policy import RoutingInfo, RoutingPolicy, Strategy
from octavo.engine.cache.keys import extend_keys, root_key
from octavo.engine.cache.pool import BlockPool
from octavo.engine.request import Request
from octavo.engine.sampling_params import SamplingParams

_NUM_REPLICAS = 256
_SIMULATED_S = 90
_BLOCK_SIZE = 16
_CACHE_BLOCKS = 4096
_PREFILL_TOKENS_PER_S = 10_000
_DECODE_TOKENS_PER_S = 50
_CHATS_PER_S = 0.4  # for each replica
_MEAN_TYPING_S = 3  # between a reply and the user's next message
_HEARTBEAT_DELAY_S = 0.5
_PARAMS = SamplingParams()
_ROOT_KEY = root_key(Request("", [], _PARAMS, seed=0))

_Process = Iterator[float]  # yields the time at which it wants to go on


def simulate(seed: int = 0) -> Iterator[str]:
    results = Simulation(_NUM_REPLICAS, "prefix", seed).run(_SIMULATED_S)
    for name, value in results.items():
        yield f"{name}: {value:.3f}"


@dataclass
class _Replica:
    cache: BlockPool = field(default_factory=lambda: BlockPool(_CACHE_BLOCKS))
    num_steps: int = 0
    prefill_ends_at: float = 0
    busy_seconds: float = 0  # summed over its requests
    num_computed: int = 0


class Simulation:
    def __init__(self, num_replicas: int, strategy: Strategy, seed: int) -> None:
        self._now = 0.0
        self._rng = Random(seed)
        self._token_rng = np.random.default_rng(seed)
        self._replicas = {str(index): _Replica() for index in range(num_replicas)}
        self._pooled_cache = BlockPool(_CACHE_BLOCKS * num_replicas)  # the ideal to compare with
        self._policy = RoutingPolicy(strategy)
        self._policy.set_replicas(self._replicas)
        self._prompt_tokens = 0
        self._hit_tokens = 0
        self._pooled_hit_tokens = 0

    def run(self, seconds: float) -> dict[str, float]:
        systems = [self._tokens(500, 2000) for _ in range(200)]
        zipf_weights = [rank**-1.1 for rank in range(1, len(systems) + 1)]
        num_chats = int(_CHATS_PER_S * len(self._replicas) * seconds)
        chosen = self._rng.choices(systems, zipf_weights, k=num_chats)
        chats = [(self._rng.uniform(0, seconds), self._chat(system)) for system in chosen]
        heartbeats = [(self._rng.random(), self._heartbeats(name)) for name in self._replicas]
        self._run_processes(chats + heartbeats, seconds)

        busy = [replica.busy_seconds for replica in self._replicas.values()]
        computed = [replica.num_computed for replica in self._replicas.values()]
        return {
            "hit_rate": self._hit_tokens / self._prompt_tokens,
            "share_of_pooled_hit_rate": self._hit_tokens / self._pooled_hit_tokens,
            "most_requests_over_mean": max(busy) / float(np.mean(busy)),
            "most_tokens_over_mean": max(computed) / float(np.mean(computed)),
            "decision_ms": self._decision_ms(systems[0]),
        }

    def _run_processes(self, starts: list[tuple[float, _Process]], until: float) -> None:
        tiebreak = count()
        queue = [(start, next(tiebreak), process) for start, process in starts]
        heapq.heapify(queue)
        while self._now < until:
            self._now, _, process = heapq.heappop(queue)
            resume_at = next(process, None)
            if resume_at is not None:
                heapq.heappush(queue, (resume_at, next(tiebreak), process))

    def _chat(self, system: list[int]) -> _Process:
        history = list(system)
        keys: list[bytes] = []
        for _ in range(self._rng.randint(1, 8)):
            history += self._tokens(50, 300)
            yield from self._reply(history, keys)
            yield self._now + self._rng.expovariate(1 / _MEAN_TYPING_S)

    def _reply(self, history: list[int], keys: list[bytes]) -> _Process:
        """One request. Extends `history` and its block `keys` with the reply."""
        arrived_at = self._now
        routing = self._route(history)
        replica = self._replicas[str(routing.replica)]

        extend_keys(keys, _ROOT_KEY, history, _BLOCK_SIZE)
        num_hit = _look_up_and_store(replica.cache, keys)
        self._prompt_tokens += len(history)
        self._hit_tokens += num_hit
        self._pooled_hit_tokens += _look_up_and_store(self._pooled_cache, keys)
        num_missed = len(history) - num_hit
        replica.num_steps += 1
        replica.num_computed += num_missed
        prefill_starts_at = max(replica.prefill_ends_at, self._now)
        replica.prefill_ends_at = prefill_starts_at + num_missed / _PREFILL_TOKENS_PER_S
        yield replica.prefill_ends_at

        self._policy.prompt_done(routing, replica.num_steps)
        reply = self._tokens(100, 400)
        history += reply
        yield self._now + len(reply) / _DECODE_TOKENS_PER_S

        self._policy.end(routing)
        extend_keys(keys, _ROOT_KEY, history, _BLOCK_SIZE)
        _look_up_and_store(replica.cache, keys)
        _look_up_and_store(self._pooled_cache, keys)
        replica.num_computed += len(reply)
        replica.busy_seconds += self._now - arrived_at

    def _heartbeats(self, name: str) -> _Process:
        replica = self._replicas[name]
        while True:
            bloom_filter = replica.cache.bloom_filter.packed()
            num_steps = replica.num_steps
            yield self._now + _HEARTBEAT_DELAY_S
            self._policy.set_bloom_filter(name, bloom_filter, num_steps)
            yield self._now + _HEARTBEAT_DELAY_S

    def _route(self, prompt: list[int]) -> RoutingInfo:
        routing = RoutingInfo(Request("", prompt, _PARAMS, seed=0), _BLOCK_SIZE)
        self._policy.dispatch(routing, self._policy.rank(routing)[0])
        return routing

    def _decision_ms(self, system: list[int]) -> float:
        """The median for 4,000 tokens: hashing, ranking and recording."""
        times = []
        for _ in range(200):
            prompt = (system + self._tokens(4000, 4000))[:4000]
            start = time.perf_counter()
            self._policy.end(self._route(prompt))
            times.append(time.perf_counter() - start)
        return 1000 * float(np.median(times))

    def _tokens(self, least: int, most: int) -> list[int]:
        length = self._rng.randint(least, most)
        return list(self._token_rng.integers(50_000, size=length).tolist())


def _look_up_and_store(cache: BlockPool, keys: list[bytes]) -> int:
    """Returns the number of tokens that were already cached."""
    hits = cache.acquire_prefix(keys)
    fresh = cache.allocate(len(keys) - len(hits))
    for key, block in zip(keys[len(hits) :], fresh, strict=True):
        cache.publish(key, block)
    cache.release(hits + fresh)
    return len(hits) * _BLOCK_SIZE
