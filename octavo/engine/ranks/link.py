"""The connection between rank 0 and a worker rank: a socket pair on one machine, else TCP."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, Self

from octavo.engine.ranks import codec

_HANDSHAKE_S = 30
_KEEPALIVE_PERIOD_S = 1


class Link:
    """One thread may send while another receives. Once it is lost, both raise `OSError`."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._socket = connection
        self._frames = Connection(os.dup(connection.fileno()))  # only for bytes, never for pickle

    @classmethod
    def dial(cls, address: str, port: int, secret: bytes, silence_timeout_s: float) -> Self:
        """Each end proves that it has the secret, and neither sends it."""
        connection = socket.create_connection((address, port), _HANDSHAKE_S)
        link = cls(connection)
        with link._handshake(silence_timeout_s):
            answer_challenge(link._frames, secret)
            deliver_challenge(link._frames, secret)
        return link

    @classmethod
    def admit(cls, connection: socket.socket, secret: bytes, silence_timeout_s: float) -> Self:
        """The other end of `dial`."""
        link = cls(connection)
        with link._handshake(silence_timeout_s):
            deliver_challenge(link._frames, secret)
            answer_challenge(link._frames, secret)
        return link

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, encoded: bytes) -> None:
        """The caller encodes a message, since it may be for many links."""
        self._frames.send_bytes(encoded)

    def receive(self) -> Any:
        try:
            return codec.decode(self._frames.recv_bytes())
        except EOFError:
            raise ConnectionError("the other end has closed the link") from None

    def cut(self) -> None:
        """From any thread. It wakes those that are sending or receiving, at both ends."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._frames.close()
        self._socket.close()

    @contextmanager
    def _handshake(self, silence_timeout_s: float) -> Iterator[None]:
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._limit_reads(_HANDSHAKE_S)
            yield
            self._limit_reads(0)
            self._keep_alive(silence_timeout_s)
        except (AssertionError, AuthenticationError, EOFError, OSError) as error:
            self.close()  # Python 3.11 asserts that a challenge is well-formed
            raise ConnectionError(f"the handshake failed: {error!r}") from None

    def _limit_reads(self, seconds: int) -> None:
        """Zero means no limit. `settimeout` would not reach the reads of a `Connection`."""
        self._socket.setsockopt(
            socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0)
        )

    def _keep_alive(self, silence_timeout_s: float) -> None:
        """A lost machine closes nothing, so each end's kernel sends heartbeats to the other's.

        Unlike a thread's, they go on while a rank holds its interpreter lock to load or compile.
        """
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        options = {
            socket.TCP_KEEPIDLE: _KEEPALIVE_PERIOD_S,
            socket.TCP_KEEPINTVL: _KEEPALIVE_PERIOD_S,
            socket.TCP_USER_TIMEOUT: min(int(1000 * silence_timeout_s), 2**31 - 1),
        }
        for option, value in options.items():
            self._socket.setsockopt(socket.IPPROTO_TCP, option, value)
