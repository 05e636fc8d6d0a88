"""Routing by one cost: the prompt work a replica would have to do, and the load it already has."""

import math
import threading
import time
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

import numpy as np

from octavo.engine.cache.bloom_filter import BLOOM_BITS, bit_indices, unpack_bloom_filter
from octavo.engine.cache.keys import encoder_keys, extend_keys, root_key
from octavo.engine.request import Request

Strategy = Literal["prefix", "least_loaded", "round_robin"]

# Costs are in queued prompt tokens. Recomputing a token costs more than waiting behind one: it
# also delays everyone who comes later, and takes cache space twice.
_UNCACHED_TOKEN_COST = 3
_ACTIVE_SAMPLE_COST = 32
# A queue that is long by chance is not worth a cache miss, but lasting popularity is. So load
# weighs steeply more on a replica that got more than its share of the recent requests.
_RECENT_REQUESTS = 16  # per replica
_POPULARITY_POWER = 16
_LIGHT_LOAD = 4 * _ACTIVE_SAMPLE_COST  # no reason to move a prefix, however popular

_SUSPECT_S = 10
_MAX_UNCONFIRMED = 1024


class RoutingInfo:
    """A request as the policy sees it."""

    def __init__(self, request: Request, block_size: int) -> None:
        self.block_size = block_size
        self.num_tokens = len(request.input_token_ids)
        self.decode_load = _ACTIVE_SAMPLE_COST * (request.params.beam_width or len(request.samples))
        keys: list[bytes] = []
        if request.encoder_token_ids:
            keys = encoder_keys(root_key(request), math.ceil(self.num_tokens / block_size))
        else:
            extend_keys(keys, root_key(request), request.prompt_token_ids, block_size)
        self.bloom_bytes, bits = np.divmod(bit_indices(keys), 8)
        self.bloom_masks = (1 << bits).astype(np.uint8)
        self.replica: str | None = None  # once it has been dispatched
        self.is_sent = False  # to that replica, which may be dead already
        self.is_accepted = False  # by that replica, which was therefore alive
        self.load = 0  # that it puts on that replica
        self.ended = False

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # it rides with the call only so that the router sees it


@dataclass
class _Replica:
    column: int
    load: int = 0  # from this gateway
    last_turn: int = 0
    suspect_until: float = 0
    # Prefixes that its Bloom filter may not show yet: queued, or computed by a given step.
    queued: set[RoutingInfo] = field(default_factory=set)
    unconfirmed: deque[tuple[int, RoutingInfo]] = field(
        default_factory=lambda: deque(maxlen=_MAX_UNCONFIRMED)
    )


class RoutingPolicy:
    """One gateway's view of one model's replicas, in about 32 KiB each.

    Serve routes on a thread of its own, while the gateway's thread sees requests start and end.
    """

    def __init__(self, strategy: Strategy = "prefix") -> None:
        self.strategy = strategy
        self._lock = threading.Lock()
        self._replicas: dict[str, _Replica] = {}
        self._bloom_filters = np.zeros((BLOOM_BITS // 8, 0), np.uint8)  # a column per replica
        self._popularity = np.ones(0)  # recent requests, over the mean
        self._foreign_loads: Mapping[str, int] = {}
        self._turns = count(1)

    def set_replicas(self, names: Collection[str]) -> None:
        """A restarted replica has a new name, and so starts with an empty cache."""
        with self._lock:
            if self._replicas.keys() == set(names):
                return
            # The columns of the replicas that stay.
            new = [column for column, name in enumerate(names) if name in self._replicas]
            old = [self._replicas[name].column for name in names if name in self._replicas]
            bloom_filters = np.zeros((BLOOM_BITS // 8, len(names)), np.uint8)
            popularity = np.ones(len(names))
            bloom_filters[:, new] = self._bloom_filters[:, old]
            popularity[new] = self._popularity[old]
            self._bloom_filters = bloom_filters
            self._popularity = popularity
            self._replicas = {name: self._replicas.get(name) or _Replica(0) for name in names}
            for column, replica in enumerate(self._replicas.values()):
                replica.column = column

    def set_bloom_filter(self, name: str, bloom_filter: bytes, num_steps: int) -> None:
        """What a replica really held after that many steps, other gateways' prefixes included."""
        with self._lock:
            replica = self._replicas.get(name)
            if replica is None:
                return
            self._bloom_filters[:, replica.column] = unpack_bloom_filter(bloom_filter)
            while replica.unconfirmed and replica.unconfirmed[0][0] <= num_steps:
                replica.unconfirmed.popleft()
            for routing in replica.queued:
                self._assume_cached(routing, replica)
            for _, routing in replica.unconfirmed:
                self._assume_cached(routing, replica)

    def own_loads(self) -> dict[str, int]:
        with self._lock:
            return {name: replica.load for name, replica in self._replicas.items()}

    def set_foreign_loads(self, loads: Mapping[str, int]) -> None:
        """The sum of the other gateways' `own_loads`."""
        self._foreign_loads = loads

    def suspect(self, name: str | None, seconds: float = _SUSPECT_S) -> None:
        """A replica that has just lost a request comes last, until Serve has had time to judge."""
        with self._lock:
            replica = self._replicas.get(name or "")
            if replica is not None:
                replica.suspect_until = max(replica.suspect_until, time.monotonic() + seconds)

    def rank(self, routing: RoutingInfo) -> list[str]:
        """Cheapest first. Equal replicas take turns."""
        with self._lock:
            names = list(self._replicas)
            replicas = self._replicas.values()
            now = time.monotonic()
            turns = [replica.last_turn for replica in replicas]
            suspects = [replica.suspect_until > now for replica in replicas]
            order = np.lexsort(np.array([turns, self._costs(routing), suspects]))  # last key first
            return [names[index] for index in order.tolist()]

    def dispatch(self, routing: RoutingInfo, name: str) -> None:
        """Call this at once, not when the replica answers, or a burst lands on one replica."""
        with self._lock:
            replica = self._replicas.get(name)
            if replica is None or routing.ended or routing.replica == name:
                return
            self._charge(routing, 0)
            routing.replica = name
            [uncached] = self._uncached_tokens(routing, slice(replica.column, replica.column + 1))
            self._charge(routing, int(uncached) + routing.decode_load)
            replica.queued.add(routing)
            replica.last_turn = next(self._turns)
            self._popularity *= 1 - 1 / (_RECENT_REQUESTS * len(self._replicas))
            self._popularity[replica.column] += 1 / _RECENT_REQUESTS
            self._assume_cached(routing, replica)

    def prompt_done(self, routing: RoutingInfo, num_steps: int) -> None:
        with self._lock:
            replica = self._replicas.get(routing.replica or "")
            if replica is not None and routing in replica.queued:
                self._charge(routing, routing.decode_load)
                replica.unconfirmed.append((num_steps, routing))

    def end(self, routing: RoutingInfo) -> None:
        with self._lock:
            routing.ended = True
            self._charge(routing, 0)

    def _costs(self, routing: RoutingInfo) -> np.ndarray:
        if self.strategy == "round_robin" or not self._replicas:
            return np.zeros(len(self._replicas))
        foreign = self._foreign_loads
        loads = np.array([r.load + foreign.get(name, 0) for name, r in self._replicas.items()])
        if self.strategy == "least_loaded":
            return loads
        weights = np.maximum(self._popularity, 1) ** _POPULARITY_POWER
        weighted = np.minimum(loads, _LIGHT_LOAD) + weights * np.maximum(loads - _LIGHT_LOAD, 0)
        return _UNCACHED_TOKEN_COST * self._uncached_tokens(routing, slice(None)) + weighted

    def _uncached_tokens(self, routing: RoutingInfo, columns: slice) -> np.ndarray:
        # [blocks, replicas]
        held = self._bloom_filters[routing.bloom_bytes, columns] & routing.bloom_masks[:, None]
        num_blocks = len(held)
        blocks_to_end = np.arange(num_blocks, 0, -1, dtype=np.int32)[:, None]
        from_first_miss = ((held == 0) * blocks_to_end).max(axis=0, initial=0)
        hits = num_blocks - from_first_miss
        uncached: np.ndarray = np.maximum(routing.num_tokens - hits * routing.block_size, 0)
        return uncached

    def _assume_cached(self, routing: RoutingInfo, replica: _Replica) -> None:
        if self.strategy == "prefix":
            column = self._bloom_filters[:, replica.column]
            np.bitwise_or.at(column, routing.bloom_bytes, routing.bloom_masks)

    def _charge(self, routing: RoutingInfo, load: int) -> None:
        replica = self._replicas.get(routing.replica or "")
        if replica is not None:
            replica.load += load - routing.load
            replica.queued.discard(routing)
        routing.load = load
