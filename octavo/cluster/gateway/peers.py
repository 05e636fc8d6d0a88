"""Gateways share their loads, metrics and stop requests through Ray's key-value store."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any
from uuid import uuid4

from ray.experimental import internal_kv

from octavo.cluster.gateway.metrics import Metrics
from octavo.cluster.routing.replica_set import ReplicaSet
from octavo.replicas.process import wire

logger = logging.getLogger("ray.serve")

_PERIOD_S = 0.5
_GONE_AFTER_S = 30
_MAX_STOPS, _MAX_ID_LENGTH = 256, 256


class Peers:
    def __init__(
        self,
        application: str,
        gateway: str,
        replica_sets: Mapping[str, ReplicaSet],
        metrics: Metrics,
        on_stop: Callable[[str], object],
    ) -> None:
        self._on_stop = on_stop
        self._own_stops: deque[tuple[str, str]] = deque(maxlen=_MAX_STOPS)  # nonce, request id
        self._seen_stops: set[str] | None = None
        self.metrics_texts: list[str] = []
        self._prefix = f"octavo/{application}/gateways/".encode()
        self._key = self._prefix + gateway.encode()
        self._replica_sets = replica_sets
        self._metrics = metrics
        self._last_change: dict[bytes, tuple[int, float]] = {}  # clocks of nodes may disagree
        threading.Thread(target=self._run, daemon=True).start()

    def announce_stop(self, request_id: str) -> None:
        if len(request_id) <= _MAX_ID_LENGTH:
            self._own_stops.append((uuid4().hex, request_id))

    def _run(self) -> None:
        while True:
            try:
                self._exchange()
            except Exception:  # routing goes on with the loads it has
                logger.exception("The other gateways could not be reached.")
            time.sleep(_PERIOD_S)

    def _exchange(self) -> None:
        loads = {
            name: replica_set.policy.own_loads() for name, replica_set in self._replica_sets.items()
        }
        note = {
            "stamp": time.time_ns(),
            "loads": loads,
            "metrics": self._metrics.own_text(),
            "stops": list(self._own_stops),
        }
        internal_kv._internal_kv_put(self._key, wire.pack(note))

        keys = set(internal_kv._internal_kv_list(self._prefix)) - {self._key}
        self._last_change = {key: seen for key, seen in self._last_change.items() if key in keys}
        notes = list(filter(None, map(self._read, keys)))
        self.metrics_texts = [note["metrics"] for note in notes]
        stops = {nonce: request_id for note in notes for nonce, request_id in note["stops"]}
        if self._seen_stops is not None:  # those from before this gateway started are not for it
            for nonce in stops.keys() - self._seen_stops:
                self._on_stop(stops[nonce])
        self._seen_stops = set(stops)
        for name, replica_set in self._replica_sets.items():
            foreign = sum((Counter(note["loads"].get(name)) for note in notes), Counter[str]())
            replica_set.policy.set_foreign_loads(foreign)

    def _read(self, key: bytes) -> Any:
        if not (data := internal_kv._internal_kv_get(key)):
            return None
        note, now = wire.unpack(data), time.monotonic()
        stamp, since = self._last_change.get(key, (None, now))
        if stamp != note["stamp"]:
            self._last_change[key] = note["stamp"], now
        elif now - since > _GONE_AFTER_S:
            internal_kv._internal_kv_del(key)
        return note
