"""Routing by one cost: the prompt work a replica would have to do, and the load it already has."""

import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import count, islice
from typing import Literal

import numpy as np

from octavo.cluster.routing.caches import Caches
from octavo.cluster.routing.info import RoutingInfo
from octavo.cluster.routing.load import SAMPLE_LOAD, SHORT_WAIT, UNCACHED_TOKEN_COST, ReplicaLoad
from octavo.cluster.routing.moves import plan_moves

Strategy = Literal["prefix", "least_loaded", "round_robin"]
Loads = Mapping[str, Sequence[int]]  # queued tokens and samples, by replica

# A new token evicts another, which is the younger the more that replica has computed lately. So
# new prompts go to a cold replica, even if it lacks a beginning that all the others have.
_EVICTION_COST = 1  # at the mean
_RECENT_REQUESTS = 16  # per replica
# A queue that is long by chance is not worth a cache miss, but lasting popularity is. So load
# weighs steeply more on a replica that got more than its share of the recent requests.
_POPULARITY_POWER = 16
_LIGHT_LOAD = 4 * SAMPLE_LOAD  # no reason to move a prefix, however popular
_SESSION_DISCOUNT = 512

_MAX_SESSIONS = 2**16
_MAX_MOVES = 16  # at a time, since each is a cancel and a call
_SUSPECT_S = 10


class RoutingPolicy:
    """One gateway's view of one model's replicas.

    Serve routes on a thread of its own, while the gateway's thread sees requests start and end.
    """

    def __init__(self, strategy: Strategy = "prefix") -> None:
        self.strategy = strategy
        self._lock = threading.Lock()
        self._replicas: dict[str, ReplicaLoad] = {}
        self._caches = Caches()
        # [replicas]
        self._popularity = np.ones(0)  # recent requests, over the mean
        self._computed = np.zeros(0)  # their uncached tokens
        self._sessions: OrderedDict[str, str] = OrderedDict()  # to replicas, oldest first
        self._worst_priority = -(2**31)  # so far
        self._turns = count(1)

    def set_replicas(self, names: Collection[str]) -> None:
        """A restarted replica has a new name, and so starts with an empty cache."""
        with self._lock:
            if self._replicas.keys() == set(names):
                return
            # The columns of the replicas that stay.
            new = [column for column, name in enumerate(names) if name in self._replicas]
            old = [self._replicas[name].column for name in names if name in self._replicas]
            self._caches.rearrange(len(names), new, old)
            popularity = np.ones(len(names))
            popularity[new] = self._popularity[old]
            self._popularity = popularity
            computed = np.zeros(len(names))
            computed[new] = self._computed[old]
            self._computed = computed
            self._replicas = {name: self._replicas.get(name) or ReplicaLoad(name) for name in names}
            for column, replica in enumerate(self._replicas.values()):
                replica.column = column

    def hear(
        self,
        name: str,
        num_steps: int,
        bloom_filter: bytes,
        host_bloom_filter: bytes | None = None,
        blocked: Iterable[str] = (),
    ) -> None:
        """From a heartbeat: what a replica really held, other gateways' prefixes included."""
        with self._lock:
            replica = self._replicas.get(name)
            if replica is None:
                return
            replica.blocked = frozenset(blocked)
            self._caches.replace(replica.column, bloom_filter, host_bloom_filter)
            while replica.unconfirmed and replica.unconfirmed[0][0] <= num_steps:
                replica.unconfirmed.popleft()
            for routing in replica.queue:
                self._assume_cached(routing, replica)
            for _, routing in replica.unconfirmed:
                self._assume_cached(routing, replica)

    def own_loads(self) -> Loads:
        with self._lock:
            replicas = self._replicas.values()
            return {each.name: [each.own_tokens, each.own_samples] for each in replicas}

    def set_foreign_loads(self, reports: Iterable[Loads]) -> None:
        """The other gateways' `own_loads`."""
        reports = list(reports)
        with self._lock:
            for name, replica in self._replicas.items():
                loads = [report[name] for report in reports if name in report]
                replica.foreign_tokens = sum(tokens for tokens, _ in loads)
                replica.foreign_samples = sum(samples for _, samples in loads)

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
            keys = [  # the last decides first
                [replica.last_turn for replica in replicas],
                *self._costs(routing, now),
                [name != routing.destination for name in names],
                [replica.suspect_until > now for replica in replicas],
            ]
            return [names[index] for index in np.lexsort(np.array(keys)).tolist()]

    def dispatch(self, routing: RoutingInfo, name: str) -> None:
        """Call this at once, not when the replica answers, or a burst lands on one replica."""
        with self._lock:
            replica = self._replicas.get(name)
            if replica is None or routing.ended or routing.replica == name:
                return
            self._release(routing)
            routing.replica = name
            [uncached] = self._caches.uncached_tokens(routing, [replica.column]).tolist()
            replica.add(routing, uncached)
            replica.last_turn = next(self._turns)
            decay = 1 - 1 / (_RECENT_REQUESTS * len(self._replicas))
            self._popularity *= decay
            self._popularity[replica.column] += 1 / _RECENT_REQUESTS
            self._computed *= decay
            self._computed[replica.column] += uncached
            self._worst_priority = max(self._worst_priority, routing.priority)
            self._assume_cached(routing, replica)
            if routing.session is not None:
                self._remember_session(routing.session, name)

    def prompt_done(self, routing: RoutingInfo, num_steps: int) -> None:
        with self._lock:
            replica = self._replicas.get(routing.replica or "")
            if replica is not None:
                replica.start_decoding(routing, num_steps)

    def end(self, routing: RoutingInfo) -> None:
        with self._lock:
            self._release(routing)
            routing.ended = True

    def moves(self) -> list[tuple[RoutingInfo, str]]:
        """Requests to end and send again, each with its `destination`."""
        if self.strategy == "round_robin":
            return []
        with self._lock:
            moves = plan_moves(self._replicas.values(), self._caches, time.monotonic())
            return list(islice(moves, _MAX_MOVES))

    def _costs(self, routing: RoutingInfo, now: float) -> list[np.ndarray]:
        """Keys to sort by, each [replicas]."""
        replicas = self._replicas.values()
        if self.strategy == "round_robin" or not replicas:
            return []
        if routing.priority < self._worst_priority:
            queued = np.array([replica.tokens_ahead_of(routing.priority) for replica in replicas])
        else:
            queued = np.array([replica.queued_tokens for replica in replicas])
        loads = queued + np.array([replica.decode_load for replica in replicas])
        if self.strategy == "least_loaded":
            return [loads]

        uncached = self._caches.uncached_tokens(routing, slice(None))
        churn = self._computed / max(self._computed.mean(), 1)
        costs = (UNCACHED_TOKEN_COST + _EVICTION_COST * churn) * uncached
        weights = np.maximum(self._popularity, 1) ** _POPULARITY_POWER
        costs += np.minimum(loads, _LIGHT_LOAD) + weights * np.maximum(loads - _LIGHT_LOAD, 0)
        home = self._replicas.get(self._sessions.get(routing.session or "", ""))
        if home is not None:
            costs[home.column] -= _SESSION_DISCOUNT

        # No hit is worth a queue while an idle replica would have the first token sooner.
        is_idle = np.array([replica.is_idle(now) for replica in replicas])
        soonest = uncached[is_idle].min() if is_idle.any() else np.inf
        is_late = (queued > 0) & (queued + uncached > soonest + SHORT_WAIT)
        return [costs, is_late]

    def _assume_cached(self, routing: RoutingInfo, replica: ReplicaLoad) -> None:
        if self.strategy == "prefix":
            self._caches.assume(replica.column, routing)

    def _remember_session(self, session: str, name: str) -> None:
        self._sessions[session] = name
        self._sessions.move_to_end(session)
        if len(self._sessions) > _MAX_SESSIONS:
            self._sessions.popitem(last=False)

    def _release(self, routing: RoutingInfo) -> None:
        replica = self._replicas.get(routing.replica or "")
        if replica is not None:
            replica.remove(routing)
