"""Messages between our own processes, as msgpack. Nothing here can run code, unlike pickle."""

import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import starmap
from operator import attrgetter
from typing import Any

import msgpack
import numpy as np

from octavo.engine.adapters import Adapter
from octavo.engine.config import EngineConfig
from octavo.engine.limits import Limits
from octavo.engine.request import Delta, Request
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scheduling.scheduler import Stats
from octavo.engine.scores import TokenScores
from octavo.replicas.heartbeat import Heartbeat


@dataclass(frozen=True, slots=True)
class Abort:
    request_id: str
    index: int | None = None


@dataclass(frozen=True, slots=True)
class StepReport:
    deltas: list[Delta]
    stats: Stats


@dataclass(frozen=True, slots=True)
class Progress:
    """From a replica to a gateway, about one request."""

    replica: str
    num_steps: int  # that its engine has taken
    deltas: list[Delta]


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


def pack(message: Any) -> bytes:
    data: bytes = msgpack.packb(message, default=_pack_extension, unicode_errors="surrogatepass")
    return data


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, **_UNPACK_OPTIONS)


class Channel:
    """Messages over a socket. Any thread may send; one iterates until the other end closes."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sending = threading.Lock()
        self.timed_out = False  # the iteration ended at the socket's timeout

    def send(self, message: Any) -> None:
        data = pack(message)
        with self._sending:
            self._socket.sendall(data)

    def __iter__(self) -> Iterator[Any]:
        unpacker = msgpack.Unpacker(max_buffer_size=0, **_UNPACK_OPTIONS)
        try:
            while data := self._socket.recv(2**18):
                unpacker.feed(data)
                yield from unpacker
        except OSError as error:
            self.timed_out = isinstance(error, TimeoutError)

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes the thread that is reading
        self._socket.close()


def _pack_extension(value: Any) -> msgpack.ExtType:
    if isinstance(value, np.ndarray):
        return msgpack.ExtType(_ARRAY, pack([value.dtype.str, value.shape, value.tobytes()]))
    values = [getattr(value, name) for name in _FIELDS[type(value)]]
    if isinstance(value, StepReport):  # hundreds of deltas, which as plain rows pack in C
        values[0] = list(map(_DELTA_ROW, value.deltas))
    return msgpack.ExtType(_RECORDS.index(type(value)), pack(values))


def _unpack_extension(code: int, data: bytes) -> Any:
    if code == _ARRAY:
        dtype, shape, content = unpack(data)
        return np.frombuffer(content, dtype).reshape(shape)
    record, values = _RECORDS[code], unpack(data)
    if record is StepReport:
        values[0] = list(starmap(Delta, values[0]))
    return record(**dict(zip(_FIELDS[record], values, strict=True)))


_UNPACK_OPTIONS = {
    "ext_hook": _unpack_extension,
    "strict_map_key": False,
    "unicode_errors": "surrogatepass",
}
