#!/usr/bin/env python
"""Drive the real routing policy with simulated replicas, on chats with skewed system prompts.

A replica prefills 10,000 tokens a second in order of arrival, and decodes 50 a second for each
request. Its cache is the engine's own block pool, and its Bloom filter arrives half a second late.
"""

import argparse
import heapq
import json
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

BLOCK_SIZE = 16
CACHE_BLOCKS = 4096
CHATS_PER_SECOND = 0.4  # for each replica
PARAMS = SamplingParams()
ROOT_KEY = root_key(Request("", [], PARAMS, 0))

Process = Iterator[float]  # yields the time at which it wants to go on


@dataclass
class Replica:
    cache: BlockPool = field(default_factory=lambda: BlockPool(CACHE_BLOCKS))
    num_steps: int = 0
    prefill_ends_at: float = 0
    busy_seconds: float = 0  # summed over its requests
    num_computed: int = 0


def use(cache: BlockPool, keys: list[bytes]) -> int:
    """Look a prefix up and cache it. Returns the tokens that were found."""
    hits = cache.acquire_prefix(keys)
    fresh = cache.allocate(len(keys) - len(hits))
    for key, block in zip(keys[len(hits) :], fresh, strict=True):
        cache.publish(key, block)
    cache.release(hits + fresh)
    return len(hits) * BLOCK_SIZE


class Simulation:
    def __init__(self, num_replicas: int, strategy: Strategy, seed: int) -> None:
        self.now = 0.0
        self.rng = Random(seed)
        self.arrays = np.random.default_rng(seed)
        self.replicas = {str(index): Replica() for index in range(num_replicas)}
        self.pooled = BlockPool(CACHE_BLOCKS * num_replicas)
        self.policy = RoutingPolicy(strategy)
        self.policy.set_replicas(self.replicas)
        self.num_prompt = self.num_hit = self.num_pooled_hit = 0

    def run(self, seconds: float) -> dict[str, float]:
        systems = [self.tokens(500, 2000) for _ in range(200)]
        weights = [rank**-1.1 for rank in range(1, len(systems) + 1)]  # Zipf
        num_chats = int(CHATS_PER_SECOND * len(self.replicas) * seconds)
        processes = [
            self.chat(system) for system in self.rng.choices(systems, weights, k=num_chats)
        ]
        order = count()
        queue = [(self.rng.uniform(0, seconds), next(order), each) for each in processes]
        queue += [(self.rng.random(), next(order), self.reports(name)) for name in self.replicas]
        heapq.heapify(queue)
        while self.now < seconds:
            self.now, _, process = heapq.heappop(queue)
            if (when := next(process, None)) is not None:
                heapq.heappush(queue, (when, next(order), process))

        busy = [replica.busy_seconds for replica in self.replicas.values()]
        computed = [replica.num_computed for replica in self.replicas.values()]
        return {
            "hit_rate": self.num_hit / self.num_prompt,
            "share_of_pooled_hit_rate": self.num_hit / self.num_pooled_hit,
            "most_requests_over_mean": max(busy) / float(np.mean(busy)),
            "most_tokens_over_mean": max(computed) / float(np.mean(computed)),
            "decision_ms": self.decision_ms(systems[0]),
        }

    def chat(self, system: list[int]) -> Process:
        history, keys = list(system), list[bytes]()
        for _ in range(self.rng.randint(1, 8)):
            history += self.tokens(50, 300)
            routing = self.route(history)
            replica = self.replicas[str(routing.replica)]
            extend_keys(keys, ROOT_KEY, history, BLOCK_SIZE)
            num_hit, started = use(replica.cache, keys), self.now
            self.num_prompt += len(history)
            self.num_hit += num_hit
            self.num_pooled_hit += use(self.pooled, keys)
            replica.num_steps += 1
            replica.num_computed += len(history) - num_hit
            prefill_s = (len(history) - num_hit) / 10_000
            replica.prefill_ends_at = max(replica.prefill_ends_at, self.now) + prefill_s
            yield replica.prefill_ends_at

            self.policy.prompt_done(routing, replica.num_steps)
            history += (reply := self.tokens(100, 400))
            yield self.now + len(reply) / 50

            self.policy.end(routing)
            extend_keys(keys, ROOT_KEY, history, BLOCK_SIZE)
            use(replica.cache, keys)
            use(self.pooled, keys)
            replica.num_computed += len(reply)
            replica.busy_seconds += self.now - started
            yield self.now + self.rng.expovariate(1 / 3)  # the user reads and types

    def reports(self, name: str) -> Process:
        replica = self.replicas[name]
        while True:
            bloom_filter, num_steps = replica.cache.bloom_filter.packed(), replica.num_steps
            yield self.now + 0.5
            self.policy.set_bloom_filter(name, bloom_filter, num_steps)
            yield self.now + 0.5

    def route(self, prompt: list[int]) -> RoutingInfo:
        routing = RoutingInfo(Request("", prompt, PARAMS, 0), BLOCK_SIZE)
        self.policy.dispatch(routing, self.policy.rank(routing)[0])
        return routing

    def decision_ms(self, system: list[int]) -> float:
        """The median for 4,000 tokens: hashing, ranking and recording."""
        times = []
        for _ in range(200):
            prompt = (system + self.tokens(4000, 4000))[:4000]
            start = time.perf_counter()
            self.policy.end(self.route(prompt))
            times.append(time.perf_counter() - start)
        return float(np.median(times)) * 1e3

    def tokens(self, least: int, most: int) -> list[int]:
        return list(self.arrays.integers(50_000, size=self.rng.randint(least, most)).tolist())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=90, help="of simulated time")
    parser.add_argument("--routing", default="prefix", help="or least_loaded, or round_robin")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    results = Simulation(given.replicas, given.routing, given.seed).run(given.seconds)
    print(json.dumps({name: round(value, 3) for name, value in results.items()}))
