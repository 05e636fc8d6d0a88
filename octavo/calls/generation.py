"""The requests of one call, running side by side on whichever replicas they were routed to."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Self

from octavo.calls.progress import Progress
from octavo.calls.sizes import output_bytes
from octavo.engine.errors import InvalidRequestError
from octavo.engine.request import Delta
from octavo.text.streams import joined

Update = list[tuple[int, Delta]]  # (request's index, its delta), at most one per sample

# Between bursts, gRPC works off the events of those cancels. Other callers' would queue behind.
_CANCELS_PER_BURST, _CANCEL_PAUSE_S = 8, 0.02
_TOKENS_PER_PART = 64


class Generation:
    """Yields whatever has piled up, with no timer. If one request fails, the call fails.

    Requests start and are cancelled a few at a time, so that no other call waits.
    Only `max_started()` run at once: the collector stops the loop to walk what each one holds.
    """

    def __init__(
        self,
        streams: list[AsyncGenerator[Progress, None]],
        max_bytes: int,
        prompt_bytes: int,
        max_started: Callable[[], int],
        on_end: Callable[[], None],
    ) -> None:
        """`on_end` is called once for each stream, even one that was cancelled before it began."""
        self.replicas: set[str] = set()  # those that have answered
        # By request and sample.
        self._unread: defaultdict[tuple[int, int], list[Delta]] = defaultdict(list)
        self._num_running = len(streams)
        self._max_bytes = max_bytes
        self._num_bytes = prompt_bytes
        self._max_started = max_started
        self._on_end = on_end
        self._is_cancelled = False
        self._error: Exception | None = None
        self._changed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._unstarted = deque(enumerate(streams))
        self._tasks: set[asyncio.Task[None]] = set()
        self._start_next()

    def cancel(self) -> None:
        """Must be called, however the call ends. Iteration then stops after what has arrived."""
        self._is_cancelled = True
        self._changed.set()
        while self._unstarted:
            self._unstarted.pop()
            self._on_end()
        for _ in range(min(len(self._tasks), _CANCELS_PER_BURST)):
            self._tasks.pop().cancel()
        if self._tasks:
            self._loop.call_later(_CANCEL_PAUSE_S, self.cancel)

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._changed.set()

    async def whole(self) -> Update:
        await self._wait_until(lambda: not self._num_running)
        return await self._take()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Update:
        await self._wait_until(lambda: bool(self._unread) or not self._num_running)
        if not self._unread:
            raise StopAsyncIteration
        return await self._take()

    async def _wait_until(self, ready: Callable[[], bool]) -> None:
        while not ready() and not self._is_cancelled:
            if self._error is not None:
                raise self._error
            await self._changed.wait()
            self._changed.clear()

    async def _take(self) -> Update:
        unread = self._unread
        self._unread = defaultdict(list)

        def join() -> Update:
            return [(index, joined(parts)) for (index, _), parts in unread.items()]

        is_joined = all(len(parts) == 1 for parts in unread.values())
        return join() if is_joined else await asyncio.to_thread(join)

    def _start_next(self) -> None:
        if self._unstarted and len(self._tasks) < self._max_started():
            task = asyncio.create_task(self._pump(*self._unstarted.popleft()))
            task.add_done_callback(self._ended)
            self._tasks.add(task)
            self._loop.call_soon(self._start_next)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._on_end()
        self._start_next()

    async def _pump(self, index: int, stream: AsyncGenerator[Progress, None]) -> None:
        try:
            async with aclosing(stream):
                async for progress in stream:
                    for failure in filter(None, map(Delta.failure, progress.deltas)):
                        raise failure
                    self._charge(progress.deltas)
                    self.replicas.add(progress.replica)
                    for delta in progress.deltas:
                        self._keep(index, delta)
                    self._changed.set()
        except Exception as error:
            self.fail(error)
        else:
            self._num_running -= 1
            self._changed.set()

    def _charge(self, deltas: list[Delta]) -> None:
        """All output counts as unread: Serve's proxy may take it, however slow the client is."""
        self._num_bytes += output_bytes(deltas)
        if self._num_bytes > self._max_bytes:
            raise output_too_large("max_tokens", self._max_bytes)

    def _keep(self, index: int, delta: Delta) -> None:
        """Small deltas are joined now: the collector would stop the loop to walk millions."""
        parts = self._unread[index, delta.index]
        if parts and delta.logits is None and len(parts[-1].token_ids) < _TOKENS_PER_PART:
            delta = joined([parts.pop(), delta])
        parts.append(delta)


def output_too_large(param: str, max_bytes: int) -> InvalidRequestError:
    problem = f"lets the output pass {max_bytes:,} bytes (max_output_bytes)"
    return InvalidRequestError(param, problem)
