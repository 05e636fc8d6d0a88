"""One stream that carries the tokens of many requests to a gateway.

A message through Serve costs several times what a token does, so a step's tokens travel together.
Each request keeps its own call, by which Serve routes, counts, cancels and drains it. That call
says when the request moves to the feed, and the feed says when it is back on its call.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from octavo.calls.progress import FeedMessage
from octavo.replicas.process.request_stream import RequestStream

DELTAS_PER_MESSAGE = 64  # a gateway reads a message in one turn of its loop
_IDLE_S = 1


class Feed:
    """Requests are known by the stream ids that their gateway gave them."""

    def __init__(self, name: str, keepalive_s: float, pause_s: Callable[[], float]) -> None:
        """After a message, tokens pile up for `pause_s()`, unless they end their request."""
        self.name = name
        self._keepalive_s = keepalive_s
        self._pause_s = pause_s
        self._streams: dict[str, tuple[RequestStream, asyncio.Event]] = {}  # and their release
        self._unread: set[str] = set()
        self._released: list[str] = []  # and not yet reported
        self._is_pausing = False
        self._wake = asyncio.Event()

    @contextmanager
    def carrying(self, stream_id: str, stream: RequestStream) -> Iterator[asyncio.Event]:
        """The event is set once the stream is over, and the feed has taken all that it had."""
        released = asyncio.Event()
        self._streams[stream_id] = stream, released
        stream.on_change = partial(self._note_change, stream_id, stream)
        self._note_change(stream_id, stream)
        try:
            yield released
        finally:
            stream.on_change = None
            self._streams.pop(stream_id, None)
            self._unread.discard(stream_id)
            if not released.is_set():  # its call has failed, and the gateway must look there
                self._released.append(stream_id)
                self._wake.set()

    async def messages(self) -> AsyncGenerator[FeedMessage, None]:
        """Until it has carried nothing for a while: an open call would block a drain."""
        quiet_s = min(self._keepalive_s, _IDLE_S)
        resume_at = 0.0
        last_sent = 0.0
        try:
            while True:
                wait_s = resume_at - time.monotonic() if self._is_pausing else quiet_s
                with suppress(TimeoutError):
                    async with asyncio.timeout(wait_s):
                        await self._wake.wait()
                if not (self._streams or self._is_pausing or self._wake.is_set()):
                    return
                self._wake.clear()
                is_due = time.monotonic() >= resume_at
                messages = self._take(only_last=not is_due)
                if is_due:
                    pause_s = self._pause_s() if messages else 0
                    resume_at = time.monotonic() + pause_s
                    self._is_pausing = pause_s > 0
                if not messages and time.monotonic() - last_sent >= quiet_s:
                    messages = [FeedMessage([], [])]  # a keepalive
                for message in messages:
                    last_sent = time.monotonic()
                    yield message
        finally:
            for stream, released in self._streams.values():
                stream.fail("the gateway stopped reading")  # its last tokens may be lost
                released.set()

    def _note_change(self, stream_id: str, stream: RequestStream) -> None:
        self._unread.add(stream_id)
        if not self._is_pausing or stream.is_over:
            self._wake.set()

    def _take(self, only_last: bool) -> list[FeedMessage]:
        deltas = []
        ended = self._released
        self._released = []
        for stream_id in list(self._unread):
            stream, released = self._streams[stream_id]
            if only_last and not stream.is_over:
                continue
            self._unread.remove(stream_id)
            for delta in stream.take():
                delta.request_id = stream_id
                deltas.append(delta)
            if stream.is_over:
                ended.append(stream_id)
                stream.on_change = None
                released.set()
        starts = range(0, max(len(deltas), 1 if ended else 0), DELTAS_PER_MESSAGE)
        messages = [FeedMessage(deltas[start : start + DELTAS_PER_MESSAGE], []) for start in starts]
        if ended:
            messages[-1].released.extend(ended)
        return messages
