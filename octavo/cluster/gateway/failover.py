"""Continues a request on another replica, from the tokens that were already delivered.

Sampling noise depends only on the seed and the position, and the new replica rebuilds its text
from the same tokens, so the stream goes on as if nothing had happened.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

from octavo.calls.errors import FutileError, NoReplicaError, ReplicaLostError, UnavailableError
from octavo.calls.progress import Progress
from octavo.engine.request import Request

Attempt = Callable[[Request, float], AsyncGenerator[Progress, None]]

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
        """Before another try."""
        if self.remaining_s <= 0:
            raise UnavailableError(f"no replica became available within {self._seconds:g} s")
        await asyncio.sleep(_RETRY_PAUSE_S)


async def with_failover(
    attempt: Attempt,
    request: Request,
    *,
    max_failovers: int,
    wait_s: float,
    on_failover: Callable[[ReplicaLostError], None],
) -> AsyncGenerator[Progress, None]:
    unfinished = {index: list(token_ids) for index, token_ids in request.samples.items()}
    num_cached: dict[int, int] = {}  # as first reported: a later replica also finds the output
    num_failovers, deadline = 0, Deadline(wait_s)
    while unfinished:
        try:
            async with aclosing(attempt(request, deadline.remaining_s)) as stream:
                async for progress in stream:
                    for delta in progress.deltas:
                        first = num_cached.setdefault(delta.index, delta.num_cached_tokens)
                        delta.num_cached_tokens = first
                        unfinished[delta.index] += delta.token_ids
                        if delta.finish_reason is not None:
                            del unfinished[delta.index]
                    yield progress
            return
        except NoReplicaError:
            await deadline.pause()
        except ReplicaLostError as loss:
            # The request itself may be what kills them.
            if unfinished and num_failovers == max_failovers:
                raise FutileError(
                    f"{loss}, and the request has used its {max_failovers} failover(s)"
                ) from None
            if unfinished:
                on_failover(loss)
            num_failovers, deadline = num_failovers + 1, Deadline(wait_s)
            request = replace(request, resumed={i: list(ids) for i, ids in unfinished.items()})
