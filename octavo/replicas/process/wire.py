"""Our own dataclasses and arrays as msgpack. Nothing here can run code, unlike pickle."""

import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import fields
from functools import partial
from io import BufferedIOBase, RawIOBase
from itertools import starmap
from operator import attrgetter
from typing import Any

import msgpack
import numpy as np

from octavo.calls.progress import FeedMessage, Progress
from octavo.engine.adapters import Adapter
from octavo.engine.cache_groups import CacheGroup
from octavo.engine.commands import (
    AbortAll,
    CheckWeights,
    Pause,
    Ping,
    RankInfo,
    Reply,
    ResetCache,
    Resume,
    Sleep,
    Status,
    UpdateWeights,
    Wake,
)
from octavo.engine.config import EngineConfig
from octavo.engine.limits import Limits
from octavo.engine.models.description import ModelDescription
from octavo.engine.models.generation_config import GenerationConfig
from octavo.engine.pooling import DenseModule, PoolerSpec, Readout
from octavo.engine.ranks.hosts import Hosts, RemoteHost
from octavo.engine.request import Delta, Request
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scheduling.scheduler import Stats
from octavo.engine.scores import TokenScores
from octavo.engine.staged_weights import SharedWeights, WeightFiles
from octavo.engine.structured import ReasoningBlock
from octavo.engine.versions import WeightVersion
from octavo.replicas.process.heartbeat import Heartbeat
from octavo.replicas.process.messages import (
    Abort,
    Control,
    ControlReply,
    Failure,
    Start,
    StepReport,
)

# A type's extension code is its place here. Add new ones at the end: adapters that were loaded
# into a cluster outlive a redeployment.
_TYPES: tuple[type, ...] = (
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
    np.ndarray,
    Start,
    Control,
    ControlReply,
    Ping,
    ResetCache,
    Reply,
    RankInfo,
    CacheGroup,
    ModelDescription,
    GenerationConfig,
    FeedMessage,
    AbortAll,
    CheckWeights,
    Pause,
    Resume,
    SharedWeights,
    Sleep,
    Status,
    UpdateWeights,
    Wake,
    WeightFiles,
    WeightVersion,
    ReasoningBlock,
    DenseModule,
    PoolerSpec,
    Readout,
    Hosts,
    RemoteHost,
)
_CODES = {kind: code for code, kind in enumerate(_TYPES)}
_FIELDS = {kind: [f.name for f in fields(kind)] for kind in _TYPES if kind is not np.ndarray}
_BEGIN_WITH_DELTAS = (StepReport, FeedMessage)  # hundreds of them, which as plain rows pack in C
_delta_as_row = attrgetter(*_FIELDS[Delta])

_LARGE_ARRAY_BYTES = 2**16
_PIECE_BYTES = 2**20
_LENGTH = struct.Struct("<Q")


def pack(message: Any, large: list[np.ndarray] | None = None) -> bytes:
    """If `large` is given, the content of large arrays is left out, and they are added to it."""
    extension = partial(_pack_extension, large=large)
    # Users' text may hold lone surrogates: in `stop`, `cache_salt`, a grammar or a path.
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
        for piece in _pieces_of(np.ascontiguousarray(array)):
            yield bytes(piece)


class Joiner:
    """Undoes `split`."""

    def __init__(self) -> None:
        self._message: Any = None
        self._unfilled: deque[memoryview] = deque()  # of the message's large arrays

    def feed(self, piece: bytes) -> Any:
        """Returns a message once it is whole, and None before."""
        if self._unfilled:
            self._unfilled.popleft()[:] = piece
        else:
            large: list[np.ndarray] = []
            self._message = unpack(piece, large)
            for array in large:
                self._unfilled += _pieces_of(array)
        if self._unfilled:
            return None
        message = self._message
        self._message = None
        return message


def framed(message: Any) -> Iterator[bytes]:
    """For a stream of bytes, which `read_frames` reads."""
    for piece in split(message):
        yield _LENGTH.pack(len(piece)) + piece


def read_frames(stream: RawIOBase | BufferedIOBase) -> Iterator[Any]:
    """Each message, until the stream ends or is cut off."""
    joiner = Joiner()
    while True:
        header = stream.read(_LENGTH.size)
        if len(header) < _LENGTH.size:
            return
        [length] = _LENGTH.unpack(header)
        piece = stream.read(length)
        if len(piece) < length:
            return
        message = joiner.feed(piece)
        if message is not None:
            yield message


def _pieces_of(array: np.ndarray) -> list[memoryview]:
    content = array.data.cast("B")
    return [content[start : start + _PIECE_BYTES] for start in range(0, len(content), _PIECE_BYTES)]


def _pack_extension(value: Any, large: list[np.ndarray] | None) -> msgpack.ExtType:
    if isinstance(value, np.ndarray):
        return msgpack.ExtType(_CODES[np.ndarray], _pack_array(value, large))
    kind = type(value)
    values = [getattr(value, name) for name in _FIELDS[kind]]
    if kind in _BEGIN_WITH_DELTAS:
        values[0] = list(map(_delta_as_row, values[0]))
    return msgpack.ExtType(_CODES[kind], pack(values, large))


def _unpack_extension(code: int, data: bytes, large: list[np.ndarray] | None) -> Any:
    kind = _TYPES[code]
    if kind is np.ndarray:
        return _unpack_array(data, large)
    values = unpack(data, large)
    if kind in _BEGIN_WITH_DELTAS:
        values[0] = list(starmap(Delta, values[0]))
    return kind(**dict(zip(_FIELDS[kind], values, strict=True)))


def _pack_array(array: np.ndarray, large: list[np.ndarray] | None) -> bytes:
    if large is None or array.nbytes < _LARGE_ARRAY_BYTES:
        return pack([array.dtype.str, array.shape, array.tobytes()])
    large.append(array)
    return pack([array.dtype.str, array.shape, None])


def _unpack_array(data: bytes, large: list[np.ndarray] | None) -> np.ndarray:
    dtype, shape, content = unpack(data)
    if content is not None:
        return np.frombuffer(content, dtype).reshape(shape)
    assert large is not None
    array = np.empty(shape, dtype)
    large.append(array)
    return array
