"""Takes queued requests back from their replica, when the policy has a better one for them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from octavo.calls.errors import RequestMovedError
from octavo.cluster.gateway.silence import SilenceWatch
from octavo.cluster.routing.moves import MOVE_PERIOD_S
from octavo.cluster.routing.policy import RoutingPolicy


class Mover:
    def __init__(self, policy: RoutingPolicy, watch: SilenceWatch, enabled: bool) -> None:
        self._policy = policy
        self._watch = watch
        self._enabled = enabled
        self._num_requests = 0
        self._timer: asyncio.TimerHandle | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around each request. An idle gateway has no timer."""
        self._num_requests += 1
        self._schedule()
        try:
            yield
        finally:
            self._num_requests -= 1

    def _schedule(self) -> None:
        if self._enabled and self._num_requests and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(MOVE_PERIOD_S, self._move)

    def _move(self) -> None:
        self._timer = None
        self._schedule()
        for routing, destination in self._policy.moves():
            self._watch.interrupt(routing, RequestMovedError(destination))
