"""How replies are written: JSON and server-sent events, or msgpack.

An encoder holds the GIL until it is done, so a large reply is written in pieces.
"""

import json
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack
import numpy as np

from octavo.calls.logprobs import LOWEST_LOGPROB

Json = dict[str, Any]

_ITEMS_PER_PIECE = 256
_BYTES_PER_PIECE = 2**18
_MSGPACK_BIN32 = 0xC6


class Format(NamedTuple):
    media_type: str
    stream_media_type: str
    whole: Callable[[Any], bytes]
    pieces: Callable[[Any], Iterator[bytes]]  # they join to the same content
    event_start: Callable[[Any], bytes]  # of the content
    event_end: bytes
    end_of_stream: bytes

    def event(self, content: Any) -> bytes:
        return self.event_start(content) + self.whole(content) + self.event_end


@dataclass(frozen=True)
class Tensor:
    """Raw bytes in msgpack, where a plain array would be nested lists."""

    array: np.ndarray


class JsonArray:
    """A list that is encoded as it grows.

    As Python objects, its items would take far more memory, and a long time to free.
    """

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self._runs: list[bytes] = []  # of encoded items, without brackets
        self._unencoded: list[Any] = []
        for item in items:
            self.append(item)

    def append(self, item: Any) -> None:
        self._unencoded.append(item)
        if len(self._unencoded) == _ITEMS_PER_PIECE:
            self._runs.append(_bare_json(self._unencoded))
            self._unencoded = []

    def copy(self) -> "JsonArray":
        clone = JsonArray(self._unencoded)
        clone._runs = self._runs.copy()
        return clone

    def runs(self) -> list[bytes]:
        """Joined by commas, they are the list without its brackets."""
        if not self._unencoded:
            return self._runs
        return [*self._runs, _bare_json(self._unencoded)]

    def tolist(self) -> list[Any]:
        items = []
        for run in self._runs:
            items += json.loads(b"[" + run + b"]")
        return items + self._unencoded


def _as_json(content: Any) -> bytes:
    return _ENCODER.encode(content).encode()


def _bare_json(content: Any) -> bytes:
    """Without its brackets or quotes."""
    return _as_json(content)[1:-1]


def _as_list(value: Any) -> Any:
    """The encoders call this for any type that they do not know, and again on what it returns."""
    if isinstance(value, Tensor):
        return _finite(value.array)
    if isinstance(value, Iterator):
        return list(value)
    return value.tolist()


# ASCII only: some clients also split lines at U+2028 and U+0085.
_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=_as_list)


def _finite(array: np.ndarray) -> np.ndarray:
    """JSON has neither NaN nor infinity."""
    return np.nan_to_num(array, nan=LOWEST_LOGPROB, neginf=LOWEST_LOGPROB)


def _json_pieces(value: Any) -> Iterator[bytes]:
    match value:
        case dict():
            yield b"{"
            separator = b""
            for key, item in value.items():
                yield separator + _as_json(key) + b":"
                yield from _json_pieces(item)
                separator = b","
            yield b"}"
        case str():
            yield b'"'
            for part in _slices(value, _BYTES_PER_PIECE):
                yield _bare_json(part)
            yield b'"'
        case Tensor():
            yield from _json_list(_json_pieces(_finite(row)) for row in value.array)
        case JsonArray():
            yield from _json_list([run] for run in value.runs())
        case Iterator() | [dict(), *_]:  # each item may be large
            yield from _json_list(_json_pieces(item) for item in value)
        case list() | np.ndarray():
            yield from _json_list([_bare_json(run)] for run in _slices(value, _ITEMS_PER_PIECE))
        case _:
            yield _as_json(value)


def _json_list(elements: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    """Brackets and commas around elements that each come in pieces."""
    yield b"["
    for index, pieces in enumerate(elements):
        if index > 0:
            yield b","
        yield from pieces
    yield b"]"


def _as_msgpack(content: Any) -> bytes:
    return b"".join(_msgpack_pieces(content))


def _msgpack_pieces(content: Any) -> Iterator[bytes]:
    packer = msgpack.Packer(default=_as_list, unicode_errors="backslashreplace")

    def pieces(value: Any) -> Iterator[bytes]:
        match value:
            case dict():
                yield packer.pack_map_header(len(value))
                for key, item in value.items():
                    yield packer.pack(key)
                    yield from pieces(item)
            case Tensor(array):
                yield from pieces(
                    {"dtype": array.dtype.str, "shape": array.shape, "data": array.data}
                )
            case memoryview():
                # The packer cannot write a binary's header without its content.
                yield struct.pack(">BI", _MSGPACK_BIN32, value.nbytes)
                for part in _slices(value.cast("B"), _BYTES_PER_PIECE):
                    yield bytes(part)
            case list() | np.ndarray():
                yield packer.pack_array_header(len(value))
                for item in value:
                    if isinstance(item, dict):
                        yield from pieces(item)
                    else:
                        yield packer.pack(item)
            case _:
                yield packer.pack(value)

    return pieces(content)


def _slices(values: Any, size: int) -> Iterator[Any]:
    return (values[start : start + size] for start in range(0, len(values), size))


JSON = Format(
    media_type="application/json",
    stream_media_type="text/event-stream",
    whole=_as_json,
    pieces=_json_pieces,
    event_start=lambda _: b"data: ",
    event_end=b"\n\n",
    end_of_stream=b"data: [DONE]\n\n",
)
NAMED_EVENTS = JSON._replace(
    event_start=lambda content: f"event: {content['type']}\ndata: ".encode(), end_of_stream=b""
)
MSGPACK = Format(
    media_type="application/msgpack",
    stream_media_type="application/msgpack",
    whole=_as_msgpack,
    pieces=_msgpack_pieces,
    event_start=lambda _: b"",
    event_end=b"",
    end_of_stream=b"",
)
