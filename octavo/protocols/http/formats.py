"""How replies are written: JSON and server-sent events, or msgpack.

An encoder holds the interpreter lock until it is done, so a large reply is written in pieces.
"""

import json
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack
import numpy as np

Json = dict[str, Any]

_LOWEST = -9999.0  # JSON has no infinity
_ITEMS_PER_PIECE = 256
_BYTES_PER_PIECE = 2**18


class Format(NamedTuple):
    media_type: str
    stream_media_type: str
    whole: Callable[[Any], bytes]
    pieces: Callable[[Any], Iterator[bytes]]  # they join to the same content
    event_start: bytes
    event_end: bytes
    end_of_stream: bytes

    def event(self, content: Any) -> bytes:
        return self.event_start + self.whole(content) + self.event_end


@dataclass(frozen=True)
class Tensor:
    """Raw bytes in msgpack, where a plain array would be nested lists."""

    array: np.ndarray


class JsonArray:
    """Encoded as it grows. As objects its items would take far more memory, and time to free."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self._encoded: list[bytes] = []  # runs of items, without brackets
        self._rest: list[Any] = []
        for item in items:
            self.append(item)

    def append(self, item: Any) -> None:
        self._rest.append(item)
        if len(self._rest) == _ITEMS_PER_PIECE:
            self._encoded.append(_bare_json(self._rest))
            self._rest = []

    def copy(self) -> "JsonArray":
        copy = JsonArray(self._rest)
        copy._encoded = self._encoded.copy()
        return copy

    def runs(self) -> list[bytes]:
        return [*self._encoded, _bare_json(self._rest)] if self._rest else self._encoded

    def tolist(self) -> list[Any]:
        return [item for run in self._encoded for item in json.loads(b"[%s]" % run)] + self._rest


def _as_json(content: Any) -> bytes:
    # ASCII only: some clients also split lines at U+2028 and U+0085.
    return json.dumps(content, allow_nan=False, separators=(",", ":"), default=_as_list).encode()


def _bare_json(content: Any) -> bytes:
    """Without its brackets or quotes."""
    return _as_json(content)[1:-1]


def _as_list(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _finite(value.array)
    return list(value) if isinstance(value, Iterator) else value.tolist()


def _finite(array: np.ndarray) -> np.ndarray:
    return np.nan_to_num(array, nan=_LOWEST, neginf=_LOWEST)


def _json_pieces(value: Any) -> Iterator[bytes]:
    match value:
        case dict():
            yield b"{"
            for place, (key, item) in enumerate(value.items()):
                yield b"," * bool(place) + _as_json(key) + b":"
                yield from _json_pieces(item)
            yield b"}"
        case str():
            yield b'"'
            yield from map(_bare_json, _slices(value, _BYTES_PER_PIECE))
            yield b'"'
        case Tensor():
            yield from _json_list(map(_json_pieces, map(_finite, value.array)))
        case JsonArray():
            yield from _json_list([run] for run in value.runs())
        case Iterator() | [dict(), *_]:
            yield from _json_list(map(_json_pieces, value))
        case list() | np.ndarray():
            yield from _json_list([_bare_json(run)] for run in _slices(value, _ITEMS_PER_PIECE))
        case _:
            yield _as_json(value)


def _json_list(parts: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    yield b"["
    for place, pieces in enumerate(parts):
        yield b"," * bool(place)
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
                # The header of a bin 32, for which the packer has no call.
                yield struct.pack(">BI", 0xC6, value.nbytes)
                yield from map(bytes, _slices(value.cast("B"), _BYTES_PER_PIECE))
            case list() | np.ndarray():
                yield packer.pack_array_header(len(value))
                for item in value:
                    yield from pieces(item) if isinstance(item, dict) else [packer.pack(item)]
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
    event_start=b"data: ",
    event_end=b"\n\n",
    end_of_stream=b"data: [DONE]\n\n",
)
MSGPACK = Format(
    media_type="application/msgpack",
    stream_media_type="application/msgpack",
    whole=_as_msgpack,
    pieces=_msgpack_pieces,
    event_start=b"",
    event_end=b"",
    end_of_stream=b"",
)
