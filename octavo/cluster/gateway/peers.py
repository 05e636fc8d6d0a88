"""Gateways share their loads, metrics and stop requests through Ray's key-value store."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple
from uuid import uuid4

from octavo.cluster.gateway.metrics import Metrics
from octavo.cluster.routing.policy import Loads
from octavo.cluster.routing.replica_set import ReplicaSet
from octavo.replicas.process import wire
from octavo.replicas.serve.ray_internals import KeyValueStore

logger = logging.getLogger("ray.serve")

_PERIOD_S = 0.5
_GONE_AFTER_S = 30
_MAX_STOPS = 256
_MAX_ID_LENGTH = 256


class _Report(NamedTuple):
    """What one gateway tells the others."""

    stamp: int  # changes with every report
    loads: dict[str, Loads]  # by model
    metrics: str
    stops: list[tuple[str, str]]  # a nonce, and the id of the request to stop


class Peers:
    def __init__(
        self,
        application: str,
        gateway: str,
        replica_sets: Mapping[str, ReplicaSet],
        metrics: Metrics,
        on_stop: Callable[[str], object],
    ) -> None:
        self.metrics_texts: list[str] = []
        self._reports = KeyValueStore(f"octavo/{application}/gateways/")
        self._gateway = gateway
        self._replica_sets = replica_sets
        self._metrics = metrics
        self._on_stop = on_stop
        self._own_stops: deque[tuple[str, str]] = deque(maxlen=_MAX_STOPS)
        self._seen_stops: set[str] | None = None
        # Each peer's stamp, and when it changed by our own clock: those of nodes may disagree.
        self._last_change: dict[str, tuple[int, float]] = {}
        threading.Thread(target=self._run, daemon=True).start()

    def announce_stop(self, request_id: str) -> None:
        if len(request_id) <= _MAX_ID_LENGTH:
            self._own_stops.append((uuid4().hex, request_id))

    def _run(self) -> None:
        while True:
            try:
                self._publish()
                self._apply(self._read_peers())
            except Exception:  # routing goes on with the loads it has
                logger.exception("The other gateways could not be reached.")
            time.sleep(_PERIOD_S)

    def _publish(self) -> None:
        loads = {model: each.policy.own_loads() for model, each in self._replica_sets.items()}
        report = _Report(time.time_ns(), loads, self._metrics.own_text(), list(self._own_stops))
        self._reports[self._gateway] = wire.pack(report._asdict())

    def _read_peers(self) -> list[_Report]:
        """Also removes the report of a gateway that has stopped writing."""
        reports = []
        last_change = {}
        for peer in set(self._reports) - {self._gateway}:
            data = self._reports.get(peer)
            if not data:
                continue
            report = _Report(**wire.unpack(data))
            reports.append(report)
            now = time.monotonic()
            stamp, changed_at = self._last_change.get(peer, (None, now))
            if stamp != report.stamp:
                changed_at = now
            elif now - changed_at > _GONE_AFTER_S:
                del self._reports[peer]
            last_change[peer] = (report.stamp, changed_at)
        self._last_change = last_change
        return reports

    def _apply(self, reports: list[_Report]) -> None:
        self.metrics_texts = [report.metrics for report in reports]

        stops: dict[str, str] = {}
        for report in reports:
            stops.update(report.stops)
        if self._seen_stops is not None:  # those from before this gateway started are not for it
            for nonce in stops.keys() - self._seen_stops:
                self._on_stop(stops[nonce])
        self._seen_stops = set(stops)

        for model, replica_set in self._replica_sets.items():
            replica_set.policy.set_foreign_loads(each.loads.get(model, {}) for each in reports)
