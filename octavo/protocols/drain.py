"""Counts a gateway's running calls, and refuses new ones once it has been told to stop."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from octavo.calls.errors import DrainingError


class Drain:
    def __init__(self) -> None:
        self.has_begun = False
        self._num_calls = 0
        self._idle = asyncio.Event()

    def check(self) -> None:
        """Raise if the gateway takes no more calls."""
        if self.has_begun:
            raise DrainingError

    @contextmanager
    def call(self) -> Iterator[None]:
        """Count a call as running, so that `finish` waits for it."""
        self.check()
        self._num_calls += 1
        try:
            yield
        finally:
            self._num_calls -= 1
            if self.has_begun and not self._num_calls:
                self._idle.set()

    async def finish(self, timeout_s: float) -> bool:
        """Refuse new calls and wait for the running ones. Returns whether all ended in time."""
        self.has_begun = True
        if self._num_calls:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), timeout_s)
        return not self._num_calls
