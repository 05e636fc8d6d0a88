"""Messages between our own processes, as msgpack. Nothing here can run code, unlike pickle."""

import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial
from itertools import starmap
from operator import attrgetter
from typing import Any

import msgpack
import numpy as np

from octavo.calls.progress import Progress
from octavo.engine.adapters import Adapter
from octavo.engine.config import EngineConfig
from octavo.engine.limits import Limits
from octavo.engine.request import Delta, Request
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scheduling.scheduler import Stats
from octavo.engine.scores import TokenScores
from octavo.replicas.process.heartbeat import Heartbeat


@dataclass(frozen=True, slots=True)
class Abort:
    request_id: str
    index: int | None = None


@dataclass(frozen=True, slots=True)
class StepReport:
    deltas: list[Delta]
    stats: Stats


@dataclass(frozen=True, slots=True)
class Failure:
    """The engine's last message."""

    message: str
    bad_config: bool


# A type's extension code is its place here. Both ends always run the same version.
_RECORDS = (
    Abort,
    Adapter,
    Delta,
    EngineConfig,
    Failure,
    Heartbeat,
    Limits,
    Progress,
    Request,
    SamplingParams,
    Stats,
    StepReport,
    TokenScores,
)
_FIELDS = {record: [field.name for field in fields(record)] for record in _RECORDS}
_DELTA_ROW = attrgetter(*_FIELDS[Delta])
_ARRAY = len(_RECORDS)
_LARGE_ARRAY_BYTES = 2**16
_PIECE_BYTES = 2**20
_LENGTH = struct.Struct("<Q")


def pack(message: Any, large: list[np.ndarray] | None = None) -> bytes:
    """If `large` is given, the content of large arrays is left out, and they are added to it."""
    extension = partial(_pack_extension, large=large)
    data: bytes = msgpack.packb(message, default=extension, unicode_errors="surrogatepass")
    return data


def unpack(data: bytes, large: list[np.ndarray] | None = None) -> Any:
    """The arrays whose content was left out are added to `large`, to be filled."""
    extension = partial(_unpack_extension, large=large)
    return msgpack.unpackb(
        data, ext_hook=extension, strict_map_key=False, unicode_errors="surrogatepass"
    )


def split(message: Any) -> Iterator[bytes]:
    """The message, and then its large arrays in pieces.

    Every layer that a message passes through copies it, and holds the interpreter lock meanwhile.
    """
    large: list[np.ndarray] = []
    yield pack(message, large)
    for array in large:
        yield from map(bytes, _pieces_of(np.ascontiguousarray(array)))


class Joiner:
    """Undoes `split`."""

    def __init__(self) -> None:
        self._message: Any = None
        self._unfilled: list[memoryview] = []  # the next is last

    def feed(self, piece: bytes) -> Any:
        """Returns a message once it is whole, and None before."""
        if self._unfilled:
            self._unfilled.pop()[:] = piece
        else:
            large: list[np.ndarray] = []
            self._message = unpack(piece, large)
            self._unfilled = [piece for array in large for piece in _pieces_of(array)][::-1]
        if self._unfilled:
            return None
        message, self._message = self._message, None
        return message


def framed(message: Any) -> Iterator[bytes]:
    """For a stream of bytes, which `read_frames` reads."""
    return (_LENGTH.pack(len(piece)) + piece for piece in split(message))


def read_frames(stream: Any) -> Iterator[Any]:
    """Each message, until the stream ends or is cut off."""
    joiner = Joiner()
    while len(header := stream.read(_LENGTH.size)) == _LENGTH.size:
        [length] = _LENGTH.unpack(header)
        if len(piece := stream.read(length)) < length:
            return
        if (message := joiner.feed(piece)) is not None:
            yield message


class Channel:
    """Messages over a socket. Any thread may send; one iterates until the other end closes."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sending = threading.Lock()
        self.timed_out = False  # the iteration ended at the socket's timeout

    def send(self, message: Any) -> None:
        with self._sending:
            for frame in framed(message):
                self._socket.sendall(frame)

    def __iter__(self) -> Iterator[Any]:
        try:
            with self._socket.makefile("rb", buffering=2**18) as stream:
                yield from read_frames(stream)
        except OSError as error:
            self.timed_out = isinstance(error, TimeoutError)

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes the thread that is reading
        self._socket.close()


def _pieces_of(array: np.ndarray) -> list[memoryview]:
    content = array.data.cast("B")
    return [content[start : start + _PIECE_BYTES] for start in range(0, len(content), _PIECE_BYTES)]


def _pack_extension(value: Any, large: list[np.ndarray] | None) -> msgpack.ExtType:
    if isinstance(value, np.ndarray):
        if large is None or value.nbytes < _LARGE_ARRAY_BYTES:
            return msgpack.ExtType(_ARRAY, pack([value.dtype.str, value.shape, value.tobytes()]))
        large.append(value)
        return msgpack.ExtType(_ARRAY, pack([value.dtype.str, value.shape, None]))
    values = [getattr(value, name) for name in _FIELDS[type(value)]]
    if isinstance(value, StepReport):  # hundreds of deltas, which as plain rows pack in C
        values[0] = list(map(_DELTA_ROW, value.deltas))
    return msgpack.ExtType(_RECORDS.index(type(value)), pack(values, large))


def _unpack_extension(code: int, data: bytes, large: list[np.ndarray] | None) -> Any:
    if code == _ARRAY:
        dtype, shape, content = unpack(data)
        if content is not None:
            return np.frombuffer(content, dtype).reshape(shape)
        assert large is not None
        large.append(np.empty(shape, dtype))
        return large[-1]
    record, values = _RECORDS[code], unpack(data, large)
    if record is StepReport:
        values[0] = list(starmap(Delta, values[0]))
    return record(**dict(zip(_FIELDS[record], values, strict=True)))
