"""Runs a `Call` on an event loop, with a task for each request."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, aclosing
from typing import Protocol, Self

from octavo.calls.call import Call, Update
from octavo.calls.progress import Progress
from octavo.engine.errors import EngineError, InvalidRequestError, WeightsChangedError
from octavo.engine.request import Request

# Between bursts, gRPC works off the events of those cancels. Other callers' would queue behind.
_CANCELS_PER_BURST = 8
_CANCEL_PAUSE_S = 0.02


class Sender(Protocol):
    """Gets one request to an engine, and holds its retry policy."""

    def send(self, request: Request) -> AsyncGenerator[Progress, None]:
        """One attempt. Closing the generator aborts it."""

    async def recover(self, error: EngineError) -> None:
        """After a failed attempt: return to send what remains, or raise to fail the call."""


class RunningCall:
    """Yields whatever has piled up, with no timer. If one request fails, the call fails.

    Requests start and are cancelled a few at a time, so that no other call waits for the loop.
    """

    def __init__(
        self,
        call: Call,
        open_sender: Callable[[Request], AbstractContextManager[Sender]],
        *,
        max_running: Callable[[], int] | None = None,
        on_request_end: Callable[[], None] = lambda: None,
    ) -> None:
        """Starts the call. `cancel`, or leaving its `with`, must follow however it ends.

        At most `max_running()` requests run at once, because the garbage collector stalls the loop
        to walk what each one holds. `on_request_end` is called exactly once for each request, even
        one that is cancelled before it starts.
        """
        self.replicas: set[str] = set()  # those that have answered
        self._call = call
        self._open_sender = open_sender
        self._max_running = max_running or (lambda: len(call.requests))
        self._on_request_end = on_request_end
        self._loop = asyncio.get_running_loop()
        self._unstarted = deque(range(len(call.requests)))
        self._tasks: set[asyncio.Task[None]] = set()
        self._num_unfinished = len(call.requests)
        self._is_cancelled = False
        self._error: Exception | None = None
        self._changed = asyncio.Event()
        self._ended = asyncio.Event()  # `whole` waits for this, so no token wakes it
        if not call.requests:
            self._end()
        self._start_next()

    def cancel(self) -> None:
        """Abort what still runs. Iteration stops after what has arrived."""
        self._is_cancelled = True
        self._end()
        while self._unstarted:
            self._unstarted.pop()
            self._on_request_end()
        for _ in range(min(len(self._tasks), _CANCELS_PER_BURST)):
            self._tasks.pop().cancel()
        if self._tasks:
            self._loop.call_later(_CANCEL_PAUSE_S, self.cancel)

    def fail(self, error: Exception) -> None:
        """The reader gets the first such error."""
        if self._error is None:
            self._error = error
        self._end()

    async def whole(self) -> Update:
        await self._ended.wait()
        self._raise_if_failed()
        return await self._take()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Update:
        while not self._call.has_unread:
            if self._ended.is_set():
                self._raise_if_failed()
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        return await self._take()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def _end(self) -> None:
        self._ended.set()
        self._changed.set()

    def _raise_if_failed(self) -> None:
        """An error no longer matters to a call that has finished, or that its caller stopped."""
        if self._error is not None and self._num_unfinished and not self._is_cancelled:
            raise self._error

    async def _take(self) -> Update:
        backlog = self._call.take_backlog()
        if backlog.is_quick_to_join:
            return backlog.join()
        return await asyncio.to_thread(backlog.join)

    def _start_next(self) -> None:
        """One per turn of the loop."""
        if self._unstarted and len(self._tasks) < self._max_running():
            task = asyncio.create_task(self._run(self._unstarted.popleft()))
            # Not a `finally`, which a task that is cancelled before its first step never reaches.
            task.add_done_callback(self._on_task_done)
            self._tasks.add(task)
            self._loop.call_soon(self._start_next)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if task.cancelled() and not self._is_cancelled:  # from outside, as at a loop's shutdown
            self.fail(EngineError("the request's task was cancelled"))
        self._on_request_end()
        self._start_next()

    async def _run(self, index: int) -> None:
        try:
            with self._open_sender(self._call.requests[index]) as sender:
                refusal = await self._send_with_retries(index, sender)
        except Exception as error:
            self.fail(error)
            return
        if refusal is not None:
            self.fail(refusal)
            return
        self._num_unfinished -= 1
        if not self._num_unfinished:
            self._end()

    async def _send_with_retries(self, index: int, sender: Sender) -> Exception | None:
        request = self._call.remaining(index)
        while request is not None:
            try:
                return await self._attempt(index, sender.send(request))
            except WeightsChangedError:
                if not self._call.restart(index):  # a stream cannot take back its tokens
                    raise
                request = self._call.remaining(index)
            except EngineError as error:
                request = self._call.remaining(index)
                if request is not None:
                    await sender.recover(error)
        return None

    async def _attempt(
        self, index: int, stream: AsyncGenerator[Progress, None]
    ) -> Exception | None:
        """Returns the error, if `Call.feed` raises one: unlike a sender's, it is not retried."""
        async with aclosing(stream):
            async for progress in stream:
                try:
                    self._call.feed(index, progress.deltas)
                except (EngineError, InvalidRequestError) as refusal:
                    return refusal
                self.replicas.add(progress.replica)
                self._changed.set()
        return None
