"""Messages over a socket."""

import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from octavo.replicas.process import wire


class Channel:
    """Any thread may send. One iterates, until the other end closes."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sending = threading.Lock()
        self.timed_out = False  # the iteration ended at the socket's timeout

    def send(self, message: Any) -> None:
        with self._sending:
            for frame in wire.framed(message):
                self._socket.sendall(frame)

    def __iter__(self) -> Iterator[Any]:
        try:
            with self._socket.makefile("rb", buffering=2**18) as stream:
                yield from wire.read_frames(stream)
        except OSError as error:
            self.timed_out = isinstance(error, TimeoutError)

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes the thread that is reading
        self._socket.close()
