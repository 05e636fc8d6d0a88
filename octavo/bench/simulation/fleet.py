"""A gateway and its replicas, as events on a simulated clock.

A replica prefills in order of arrival, and decodes each request at a fixed rate. Its cache is the
engine's own block pool, and its Bloom filter arrives late.
"""

import heapq
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count, takewhile
from statistics import fmean
from typing import Any

from octavo.bench.simulation.traffic import Client, Traffic, Turn
from octavo.cluster.routing.info import RoutingInfo
from octavo.cluster.routing.load import SHORT_WAIT
from octavo.cluster.routing.moves import MOVE_PERIOD_S
from octavo.cluster.routing.policy import RoutingPolicy, Strategy
from octavo.engine.cache.pool import BlockPool
from octavo.engine.request import Request
from octavo.engine.sampling_params import SamplingParams

_PREFILL_TOKENS_PER_S = 10_000
_DECODE_TOKENS_PER_S = 50
_HEARTBEAT_DELAY_S = 0.5
_PARAMS = SamplingParams()


@dataclass(eq=False)
class _Call:
    client: Client
    turn: Turn
    prompt_keys: list[bytes]
    arrival: float
    first_token_s: float = 0
    needless_wait_s: float = 0  # while an idle replica would have had its first token sooner


@dataclass
class _Replica:
    name: str
    cache: BlockPool
    queue: deque[RoutingInfo] = field(default_factory=deque)
    prefill_ends_at: float | None = None
    num_steps: int = 0
    num_steps_reported: int = 0
    busy_seconds: float = 0  # summed over its requests
    num_computed: int = 0


class Fleet:
    def __init__(
        self, traffic: Traffic, num_replicas: int, cache_tokens: int, strategy: Strategy = "prefix"
    ) -> None:
        self._traffic = traffic
        self._block_size = traffic.block_size
        num_blocks = max(cache_tokens // traffic.block_size, 1)
        names = map(str, range(num_replicas))
        self._replicas = {name: _Replica(name, BlockPool(num_blocks)) for name in names}
        self._pooled_cache = BlockPool(num_blocks * num_replicas)  # the ideal to compare with
        self.policy = RoutingPolicy(strategy)
        self.policy.set_replicas(self._replicas)
        self._now = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._tiebreak = count()
        self._calls: list[_Call] = []
        self._running: dict[RoutingInfo, _Call] = {}
        self._hit_tokens = 0
        self._pooled_hit_tokens = 0
        self._num_moves = 0

    def run(self) -> dict[str, float]:
        for client in self._traffic.clients:
            self._resume(client)
        for index, replica in enumerate(self._replicas.values()):
            self._after(index / len(self._replicas), self._heartbeat, replica)
        self._after(MOVE_PERIOD_S, self._move_requests)
        while self._now <= self._traffic.seconds or self._running:
            self._now, _, event = heapq.heappop(self._events)
            event()
        return self._results()

    def _results(self) -> dict[str, float]:
        calls = self._calls
        prompt_tokens = sum(call.turn.num_prompt_tokens for call in calls)
        busy = [replica.busy_seconds for replica in self._replicas.values()]
        computed = [replica.num_computed for replica in self._replicas.values()]
        return {
            "hit_rate": self._hit_tokens / prompt_tokens,
            "pooled_hit_rate": self._pooled_hit_tokens / prompt_tokens,
            "share_of_pooled_hit_rate": self._hit_tokens / max(self._pooled_hit_tokens, 1),
            "most_requests_over_mean": max(busy) / fmean(busy),
            "most_tokens_over_mean": max(computed) / fmean(computed),
            "unused_replicas": computed.count(0),
            "mean_first_token_s": fmean(call.first_token_s for call in calls),
            "moves_per_request": self._num_moves / len(calls),
            "longest_needless_wait_s": max(call.needless_wait_s for call in calls),
        }

    def _after(self, seconds: float, event: Callable[..., None], *arguments: Any) -> None:
        callback: Callable[[], None] = partial(event, *arguments)
        heapq.heappush(self._events, (self._now + seconds, next(self._tiebreak), callback))

    def _resume(self, client: Client) -> None:
        step = next(client, None) if self._now <= self._traffic.seconds else None
        if isinstance(step, Turn):
            prompt_keys = step.keys[: step.num_prompt_tokens // self._block_size]
            call = _Call(client, step, prompt_keys, self._now)
            self._calls.append(call)
            self._pooled_hit_tokens += self._look_up_and_store(self._pooled_cache, prompt_keys)
            self._send(call)
        elif step is not None:
            self._after(step, self._resume, client)

    def _send(self, call: _Call, destination: str | None = None) -> None:
        request = Request("", [0] * call.turn.num_prompt_tokens, _PARAMS, seed=0)
        routing = RoutingInfo(request, self._block_size, call.prompt_keys)
        routing.destination = destination
        replica = self._replicas[self.policy.rank(routing)[0]]
        self.policy.dispatch(routing, replica.name)
        routing.is_accepted = True
        self._running[routing] = call
        replica.queue.append(routing)
        self._start_prefill(replica)

    def _start_prefill(self, replica: _Replica) -> None:
        if replica.prefill_ends_at is not None or not replica.queue:
            return
        routing = replica.queue.popleft()
        num_hit = self._look_up_and_store(replica.cache, self._running[routing].prompt_keys)
        self._hit_tokens += num_hit
        replica.num_steps += 1
        replica.num_computed += routing.num_tokens - num_hit
        seconds = (routing.num_tokens - num_hit) / _PREFILL_TOKENS_PER_S
        replica.prefill_ends_at = self._now + seconds
        self._after(seconds, self._end_prefill, replica, routing)

    def _end_prefill(self, replica: _Replica, routing: RoutingInfo) -> None:
        call = self._running[routing]
        call.first_token_s = self._now - call.arrival
        self.policy.prompt_done(routing, replica.num_steps)
        seconds = call.turn.num_output_tokens / _DECODE_TOKENS_PER_S
        self._after(seconds, self._end_reply, replica, routing)
        replica.prefill_ends_at = None
        self._start_prefill(replica)

    def _end_reply(self, replica: _Replica, routing: RoutingInfo) -> None:
        call = self._running.pop(routing)
        self.policy.end(routing)
        if len(call.turn.keys) > len(call.prompt_keys):
            self._look_up_and_store(replica.cache, call.turn.keys)
            self._look_up_and_store(self._pooled_cache, call.turn.keys)
            replica.num_steps += 1
        replica.num_computed += call.turn.num_output_tokens
        replica.busy_seconds += self._now - call.arrival
        self._resume(call.client)

    def _heartbeat(self, replica: _Replica) -> None:
        if replica.num_steps > replica.num_steps_reported:  # or it would say nothing new
            replica.num_steps_reported = replica.num_steps
            report = (replica.num_steps, replica.cache.bloom_filter.packed())
            self._after(_HEARTBEAT_DELAY_S, self.policy.hear, replica.name, *report)
        self._after(2 * _HEARTBEAT_DELAY_S, self._heartbeat, replica)

    def _move_requests(self) -> None:
        if any(replica.queue for replica in self._replicas.values()):
            self._count_needless_waits()
            for routing, destination in self.policy.moves():
                self._replicas[str(routing.replica)].queue.remove(routing)
                self.policy.end(routing)
                self._send(self._running.pop(routing), destination)
                self._num_moves += 1
        self._after(MOVE_PERIOD_S, self._move_requests)

    def _count_needless_waits(self) -> None:
        """By the replicas' true state, of which the policy knows only some."""
        busy = {routing.replica for routing in self._running}
        idle = [replica for replica in self._replicas.values() if replica.name not in busy]
        for replica in self._replicas.values():
            if not idle or replica.prefill_ends_at is None:
                continue
            wait = (replica.prefill_ends_at - self._now) * _PREFILL_TOKENS_PER_S
            earlier_keys: set[bytes] = set()
            for call in (self._running[routing] for routing in replica.queue):
                wait += self._count_uncached(call, replica, earlier_keys)
                earlier_keys.update(call.prompt_keys)
                elsewhere = (self._count_uncached(call, other, set()) for other in idle)
                if wait > SHORT_WAIT and wait - SHORT_WAIT > min(elsewhere):
                    call.needless_wait_s += MOVE_PERIOD_S

    def _count_uncached(self, call: _Call, replica: _Replica, coming: set[bytes]) -> int:
        def is_cached(key: bytes) -> bool:
            return replica.cache.is_cached(key) or key in coming

        hits = list(takewhile(is_cached, call.prompt_keys))
        return call.turn.num_prompt_tokens - len(hits) * self._block_size

    def _look_up_and_store(self, cache: BlockPool, keys: list[bytes]) -> int:
        """Returns the number of tokens that were already cached."""
        keys = keys[: cache.num_blocks]
        hits = cache.acquire_prefix(keys)
        fresh = cache.allocate(len(keys) - len(hits))
        for key, block in zip(keys[len(hits) :], fresh, strict=True):
            cache.publish(key, block)
        cache.release(hits + fresh)
        return len(hits) * self._block_size
