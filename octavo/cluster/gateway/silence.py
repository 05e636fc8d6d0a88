"""Notices a replica that cannot be reached. A host that is cut off closes no socket."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from octavo.cluster.routing.info import RoutingInfo

T = TypeVar("T")

_CHECKS_PER_TIMEOUT = 10


class Addressed:
    """Stands for the `RoutingInfo` of a call that is meant for one replica."""

    is_sent = True
    is_accepted = True

    def __init__(self, replica: str) -> None:
        self.replica = replica


class SilenceWatch:
    """Silence is per replica: taking any request, or a message about one, shows that it is there.

    It is counted in checks, not in seconds, so that a pause of this process blames nobody.
    """

    def __init__(self, timeout_s: float) -> None:
        self._period_s = timeout_s / _CHECKS_PER_TIMEOUT
        self._waiting: dict[RoutingInfo | Addressed, tuple[asyncio.Timeout, float]] = {}
        self._interruptions: dict[RoutingInfo | Addressed, Exception] = {}
        self._unaccepted: set[RoutingInfo | Addressed] = set()  # when they were last looked at
        self._silent_checks: dict[str | None, int] = {}  # by replica
        self._timer: asyncio.TimerHandle | None = None

    async def receive(
        self, message: Awaitable[T], routing: RoutingInfo | Addressed, routing_deadline: float
    ) -> T:
        """Raises `TimeoutError` on silence, or if the request is still unsent at the deadline."""
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._period_s, self._check)
        if not routing.is_accepted:
            self._unaccepted.add(routing)
        try:
            async with asyncio.timeout(None) as timeout:
                self._waiting[routing] = timeout, routing_deadline
                received = await message
        except TimeoutError:
            if routing in self._interruptions:
                raise self._interruptions[routing] from None
            raise
        finally:
            del self._waiting[routing]
            self._unaccepted.discard(routing)
            self._interruptions.pop(routing, None)
            # It would tie a cancelled task, its error and all its frames into a cycle. Collecting
            # those of a large call stops the loop for a tenth of a second.
            del timeout
        self._silent_checks.pop(routing.replica, None)
        return received

    def interrupt(self, routing: RoutingInfo, error: Exception) -> None:
        """Its `receive` raises the error, unless a message comes first."""
        if routing in self._waiting:
            timeout, _ = self._waiting[routing]
            if not timeout.expired():
                self._interruptions[routing] = error
                timeout.reschedule(asyncio.get_running_loop().time())

    def _check(self) -> None:
        loop = asyncio.get_running_loop()
        for routing in [each for each in self._unaccepted if each.is_accepted]:
            self._unaccepted.remove(routing)
            self._silent_checks.pop(routing.replica, None)
        awaited = {routing.replica for routing in self._waiting if routing.is_sent}
        self._silent_checks = {name: self._silent_checks.get(name, 0) + 1 for name in awaited}
        for routing, (timeout, routing_deadline) in self._waiting.items():
            if routing.is_sent:
                is_late = self._silent_checks[routing.replica] > _CHECKS_PER_TIMEOUT
            else:
                is_late = loop.time() >= routing_deadline
            if is_late and not timeout.expired():
                timeout.reschedule(loop.time())
        self._timer = loop.call_later(self._period_s, self._check) if self._waiting else None
