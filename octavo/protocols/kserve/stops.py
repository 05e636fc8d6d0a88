"""Which calls a stop request means. Ids are the client's own: they may repeat, or be empty."""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

_REMEMBERED = 4096


class Stops:
    """An origin is one stream, or one connection's unary calls."""

    def __init__(self, tell_other_gateways: Callable[[str], None]) -> None:
        self._tell_other_gateways = tell_other_gateways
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
            if len(self._ended) > _REMEMBERED:
                self._ended.popitem(last=False)

    def stop(self, origin: Hashable, request_id: str) -> None:
        """The origin's own calls; or, if it never used this id, anybody's."""
        own = [
            event for event, source in self._running.get(request_id, {}).items() if source == origin
        ]
        for event in own:
            event.set()
        if request_id and not own and hash((origin, request_id)) not in self._ended:
            self.stop_all(request_id)
            self._tell_other_gateways(request_id)

    def stop_all(self, request_id: str) -> None:
        for event in self._running.get(request_id, ()):
            event.set()
