"""The requests of one call, running side by side on whichever replicas they were routed to."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Self

from octavo.engine.errors import InvalidRequestError
from octavo.engine.request import Delta
from octavo.replicas.streams import coalesce
from octavo.replicas.wire import Progress

Update = list[tuple[int, Delta]]  # (request's index, its delta), at most one per sample

_TOKEN_BYTES, _LOGPROB_BYTES = 256, 64  # about what each takes in a stream of JSON


class Generation:
    """Yields whatever has piled up, with no timer. If one request fails, the call fails."""

    def __init__(
        self,
        streams: list[AsyncGenerator[Progress, None]],
        max_bytes: int,
        on_end: Callable[[asyncio.Task[None]], None],
    ) -> None:
        """`on_end` is called once for each stream, even one that was cancelled before it began."""
        self.replicas: set[str] = set()  # those that have answered
        self._unread: defaultdict[int, list[Delta]] = defaultdict(list)
        self._num_running = len(streams)
        self._max_bytes, self._num_bytes = max_bytes, 0
        self._is_cancelled = False
        self._error: Exception | None = None
        self._changed = asyncio.Event()
        self._starting = asyncio.Lock()
        self._tasks = [asyncio.create_task(self._pump(*item)) for item in enumerate(streams)]
        for task in self._tasks:
            task.add_done_callback(on_end)

    def cancel(self) -> None:
        """Must be called, however the call ends. Iteration then stops after what has arrived."""
        self._is_cancelled = True
        self._changed.set()
        for task in self._tasks:
            task.cancel()

    async def whole(self) -> Update:
        await self._wait_until(lambda: not self._num_running)
        return self._take()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Update:
        await self._wait_until(lambda: bool(self._unread) or not self._num_running)
        if not self._unread:
            raise StopAsyncIteration
        return self._take()

    async def _wait_until(self, ready: Callable[[], bool]) -> None:
        while not ready() and not self._is_cancelled:
            if self._error is not None:
                raise self._error
            await self._changed.wait()
            self._changed.clear()

    def _take(self) -> Update:
        unread, self._unread = self._unread, defaultdict(list)
        return [(index, delta) for index, deltas in unread.items() for delta in coalesce(deltas)]

    def _charge(self, deltas: list[Delta]) -> None:
        """All output counts as unread: Serve takes it at once, however slow the client is."""
        for delta in deltas:
            scores = filter(None, (delta.scores, delta.prompt_scores))
            logits = (each for each in (delta.logits, delta.prompt_logits) if each is not None)
            self._num_bytes += _TOKEN_BYTES * len(delta.token_ids) + sum(x.nbytes for x in logits)
            self._num_bytes += _LOGPROB_BYTES * sum(each.logprobs.size for each in scores)
        if self._num_bytes > self._max_bytes:
            raise InvalidRequestError(
                "max_tokens", f"lets the output pass {self._max_bytes:,} bytes (max_output_bytes)"
            )

    async def _pump(self, index: int, stream: AsyncGenerator[Progress, None]) -> None:
        try:
            if index:  # one per turn of the loop, so that a large call stalls no other stream
                async with self._starting:
                    await asyncio.sleep(0)
            async with aclosing(stream):
                async for progress in stream:
                    for failure in filter(None, map(Delta.failure, progress.deltas)):
                        raise failure
                    self._charge(progress.deltas)
                    self.replicas.add(progress.replica)
                    self._unread[index] += progress.deltas
                    self._changed.set()
            self._num_running -= 1
        except Exception as error:
            self._error = error
        self._changed.set()
