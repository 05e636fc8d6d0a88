"""The gateway's retry policy: wait for a replica, and move on from one that is lost."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from octavo.calls.errors import (
    NonRetryableError,
    NoReplicaError,
    ReplicaLostError,
    RequestMovedError,
)
from octavo.calls.progress import Progress
from octavo.engine.errors import EngineError, UnavailableError, WeightsChangedError
from octavo.engine.request import Request

# Takes a request, the seconds that it may wait to be routed, and any replica to try first.
Generate = Callable[[Request, float, str | None], AsyncGenerator[Progress, None]]

_RETRY_PAUSE_S = 0.25


class Deadline:
    """How much longer a request may wait for a replica."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds

    @property
    def remaining_s(self) -> float:
        return self._deadline - time.monotonic()

    async def pause(self) -> None:
        """Wait before another try, or raise if the time is up."""
        if self.remaining_s <= 0:
            raise UnavailableError(f"no replica became available within {self._seconds:g} s")
        await asyncio.sleep(_RETRY_PAUSE_S)


class Failover:
    """The `Sender` of one request to a pool of replicas."""

    def __init__(
        self,
        generate: Generate,
        *,
        max_failovers: int,
        wait_s: float,
        on_progress: Callable[[Progress], None],
        on_failover: Callable[[ReplicaLostError], None],
        on_move: Callable[[], None] = lambda: None,
    ) -> None:
        self._generate = generate
        self._max_failovers = max_failovers
        self._wait_s = wait_s
        self._on_progress = on_progress
        self._on_failover = on_failover
        self._on_move = on_move
        self._num_failovers = 0
        self._destination: str | None = None
        self._deadline = Deadline(wait_s)

    async def send(self, request: Request) -> AsyncGenerator[Progress, None]:
        stream = self._generate(request, self._deadline.remaining_s, self._destination)
        self._destination = None
        async with aclosing(stream):
            async for progress in stream:
                for delta in progress.deltas:
                    if delta.error_kind == "weights_changed":  # the call may yet start it again
                        raise WeightsChangedError(delta.error)
                self._on_progress(progress)
                yield progress

    async def recover(self, error: EngineError) -> None:
        if isinstance(error, RequestMovedError):
            self._on_move()
            self._destination = error.destination
            self._deadline = Deadline(self._wait_s)
            return
        if isinstance(error, NoReplicaError):
            await self._deadline.pause()
            return
        if not isinstance(error, ReplicaLostError):
            raise error
        if self._num_failovers == self._max_failovers:  # the request itself may be what kills them
            message = f"{error}, and the request has used its {self._max_failovers} failover(s)"
            raise NonRetryableError(message) from None
        self._on_failover(error)
        self._num_failovers += 1
        self._deadline = Deadline(self._wait_s)
