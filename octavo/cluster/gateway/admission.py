"""The bound on one model's requests at one gateway, and how long a refused caller should wait."""

import math
import time
from collections import Counter, deque

_RECENT_DEPARTURES = 64
_LONGEST_RETRY_S = 60  # clients ignore a longer `Retry-After`, or give up


class Admission:
    def __init__(self) -> None:
        self.num_in_flight = 0
        self._by_caller: Counter[str] = Counter()
        # When the latest requests ended. Until enough have, the first is when the idle time ended.
        self._departures: deque[float] = deque(maxlen=_RECENT_DEPARTURES)

    @property
    def num_callers(self) -> int:
        return len(self._by_caller)

    def enter(self, caller: str, count: int) -> None:
        if not self.num_in_flight:
            self._departures.clear()
            self._departures.append(time.monotonic())
        self.num_in_flight += count
        self._by_caller[caller] += count

    def leave(self, caller: str) -> None:
        self.num_in_flight -= 1
        self._by_caller[caller] -= 1
        if not self._by_caller[caller]:
            del self._by_caller[caller]
        self._departures.append(time.monotonic())

    def wait_s(self, caller: str, count: int, capacity: float) -> int:
        """Seconds until `count` more requests should fit, or 0 if they fit now.

        A call that is larger than `capacity` fits once nothing else is in flight.
        """
        excess = min(self.num_in_flight + count - capacity, self.num_in_flight)
        if excess <= 0 or self._is_within_share(caller, count, capacity):
            return 0
        per_departure_s = (time.monotonic() - self._departures[0]) / len(self._departures)
        wait_s = math.ceil(excess * per_departure_s)
        return min(max(wait_s, 1), _LONGEST_RETRY_S)

    def _is_within_share(self, caller: str, count: int, capacity: float) -> bool:
        """Then others have filled the queue, and it may grow by as much as the largest holds."""
        num_callers = self.num_callers + (caller not in self._by_caller)
        if self._by_caller[caller] + count > capacity / num_callers:
            return False
        return self.num_in_flight + count <= capacity + max(self._by_caller.values())
