"""The bound on one model's requests at one gateway, and how long a refused caller should wait."""

import math
import time
from collections import deque

_RECENT_DEPARTURES = 64
_LONGEST_RETRY_S = 60  # clients ignore a longer `Retry-After`, or give up


class Admission:
    def __init__(self) -> None:
        self._num_in_flight = 0
        # When the latest requests ended. Until enough have, the first is when the idle time ended.
        self._departures: deque[float] = deque(maxlen=_RECENT_DEPARTURES)

    def enter(self, count: int) -> None:
        if not self._num_in_flight:
            self._departures.clear()
            self._departures.append(time.monotonic())
        self._num_in_flight += count

    def leave(self) -> None:
        self._num_in_flight -= 1
        self._departures.append(time.monotonic())

    def wait_s(self, count: int, capacity: float) -> int:
        """Seconds until `count` more requests should fit, or 0 if they fit now.

        A call that is larger than `capacity` fits once nothing else is in flight.
        """
        excess = min(self._num_in_flight + count - capacity, self._num_in_flight)
        if excess <= 0:
            return 0
        per_departure_s = (time.monotonic() - self._departures[0]) / len(self._departures)
        wait_s = math.ceil(excess * per_departure_s)
        return min(max(wait_s, 1), _LONGEST_RETRY_S)
