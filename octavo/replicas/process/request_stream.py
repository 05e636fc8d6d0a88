"""One request's deltas, from an engine's process to the event loop that reads them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from octavo.engine.errors import EngineLostError
from octavo.engine.request import Delta
from octavo.text.streams import TextStream, coalesce


class RequestStream:
    """Yields whatever has piled up since the last read. Leaving its `with` aborts the rest."""

    def __init__(
        self,
        request_id: str,
        given_id: str,
        text: TextStream,
        abort: Callable[[str], None],
        forget: Callable[[str], None],
    ) -> None:
        """`request_id` is the engine's, since those that callers give may repeat."""
        self.given_id = given_id
        self.loop = asyncio.get_running_loop()
        self.on_change: Callable[[], None] | None = None  # for a reader that does not wait itself
        self._request_id = request_id
        self._text = text
        self._abort = abort
        self._forget = forget
        self._unread: list[Delta] = []
        self._arrived = asyncio.Event()
        self._ended = asyncio.Event()
        self._failure: str | None = None

    @property
    def exhausted(self) -> bool:
        return not self._unread and not self._text.unfinished

    @property
    def is_over(self) -> bool:
        """Nothing more will arrive."""
        return not self._text.unfinished or self._failure is not None

    def fail(self, reason: str) -> None:
        self._failure = reason
        self._notify()

    def push(self, delta: Delta) -> None:
        if self._text.push(delta):
            self._unread.append(delta)
            self._notify()
            if not self._text.unfinished:
                self._ended.set()

    def take(self) -> list[Delta]:
        """What has piled up, if anything."""
        deltas = coalesce(self._unread)
        self._unread = []
        self._arrived.clear()
        return deltas

    async def gather(self, seconds: float) -> None:
        """Let tokens pile up, but not past the last one."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._ended.wait()

    def abort(self) -> None:
        if self._text.unfinished:
            self._abort(self._request_id)
        for index in sorted(self._text.unfinished):
            self.push(Delta(self._request_id, index, finish_reason="abort"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()
        self._forget(self._request_id)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        if self.exhausted:
            raise StopAsyncIteration
        if self._failure is None:
            await self._arrived.wait()
        if not self._unread:
            raise EngineLostError(str(self._failure))
        return self.take()

    def _notify(self) -> None:
        self._arrived.set()
        if self.on_change is not None:
            self.on_change()
