"""Finds the calls that a `stop` request cancels. Clients' ids may repeat, or be empty."""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

_MAX_ENDED_CALLS = 4096


class Stops:
    """An origin is one stream, or one connection's unary calls."""

    def __init__(self, tell_other_gateways: Callable[[str], None]) -> None:
        self._tell_other_gateways = tell_other_gateways
        # By request id: each call's stop event, and its origin.
        self._running: defaultdict[str, dict[asyncio.Event, Hashable]] = defaultdict(dict)
        self._ended: OrderedDict[int, None] = OrderedDict()  # hashes of (origin, id)

    @contextmanager
    def watching(self, origin: Hashable, request_id: str) -> Iterator[asyncio.Event]:
        """The event is set when the call is to stop."""
        stopped = asyncio.Event()
        self._running[request_id][stopped] = origin
        try:
            yield stopped
        finally:
            del self._running[request_id][stopped]
            if not self._running[request_id]:
                del self._running[request_id]
            self._ended[hash((origin, request_id))] = None
            if len(self._ended) > _MAX_ENDED_CALLS:
                self._ended.popitem(last=False)

    def stop(self, origin: Hashable, request_id: str) -> None:
        """Stop the origin's calls with this id. If it never used the id, stop anybody's."""
        running = self._running.get(request_id, {})
        own_events = [event for event, source in running.items() if source == origin]
        for event in own_events:
            event.set()
        has_used_id = bool(own_events) or hash((origin, request_id)) in self._ended
        if request_id and not has_used_id:
            self.stop_all(request_id)
            self._tell_other_gateways(request_id)

    def stop_all(self, request_id: str) -> None:
        for event in self._running.get(request_id, ()):
            event.set()
