"""The gateway's end of the replicas' feeds; see `replicas/serve/feed.py`."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from itertools import count, groupby
from operator import attrgetter

from octavo.calls.errors import ReplicaLostError
from octavo.calls.progress import FeedMessage
from octavo.engine.request import Delta

_FEWEST_REQUESTS = 4  # on all replicas; fewer would seldom share a message
_RETRY_PAUSE_S = 2  # a replica that is draining takes no new call

Open = Callable[[str, str], AsyncGenerator[FeedMessage, None]]  # takes a replica and a feed's name


class Inbox:
    """One request's. A feed may fill it before the request's own call has announced the move."""

    def __init__(self, stream_id: str) -> None:
        self.stream_id = stream_id
        self.feed: str | None = None
        self.items: asyncio.Queue[list[Delta] | Exception | None] = asyncio.Queue()

    async def receive(self) -> list[Delta] | None:
        """None once the request is back on its own call. Raises what has ended the feed."""
        item = await self.items.get()
        if isinstance(item, Exception):
            raise item
        return item


class Feeds:
    def __init__(self, open_feed: Open) -> None:
        self._open_feed = open_feed
        self._names = map(str, count())  # for stream ids and for feeds
        self._inboxes: dict[str, Inbox] = {}  # by stream id
        self._readers: dict[str, asyncio.Task[None]] = {}  # by feed
        self._next_try: dict[str, float] = {}  # by replica; never, while its feed is open

    @contextmanager
    def inbox(self) -> Iterator[Inbox]:
        inbox = Inbox(next(self._names))
        self._inboxes[inbox.stream_id] = inbox
        try:
            yield inbox
        finally:
            del self._inboxes[inbox.stream_id]

    def consider(self, replica: str) -> None:
        """Open a feed from a replica that streams without one, if that is worth a call."""
        now = time.monotonic()
        if len(self._inboxes) >= _FEWEST_REQUESTS and now >= self._next_try.get(replica, 0):
            self._next_try = {name: at for name, at in self._next_try.items() if at > now}
            self._next_try[replica] = float("inf")
            name = next(self._names)
            self._readers[name] = asyncio.create_task(self._read(replica, name))

    def move(self, inbox: Inbox, feed: str) -> None:
        inbox.feed = feed
        if feed not in self._readers:  # if it released the request first, this is never read
            inbox.items.put_nowait(ReplicaLostError("the replica's stream has ended"))

    async def _read(self, replica: str, name: str) -> None:
        error: Exception = ReplicaLostError("the replica's stream has ended")
        try:
            async with aclosing(self._open_feed(replica, name)) as messages:
                async for message in messages:
                    self._deliver(message)
        except Exception as cause:
            error = cause
        finally:
            del self._readers[name]
            self._next_try[replica] = time.monotonic() + _RETRY_PAUSE_S
            for inbox in self._inboxes.values():
                if inbox.feed == name:
                    inbox.items.put_nowait(error)

    def _deliver(self, message: FeedMessage) -> None:
        for stream_id, deltas in groupby(message.deltas, attrgetter("request_id")):
            if stream_id in self._inboxes:  # or it was cancelled
                self._inboxes[stream_id].items.put_nowait(list(deltas))
        for stream_id in message.released:
            if stream_id in self._inboxes:
                self._inboxes[stream_id].items.put_nowait(None)
