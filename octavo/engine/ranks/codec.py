"""Messages between ranks as bytes: JSON, followed by the content of their arrays.

Unlike pickle, it can build only the dataclasses and named tuples that a `Message` is annotated to
hold. msgpack would do too, but the engine must run without it.

JSON's objects are kept for what JSON lacks. Each has one key, which names the type.
"""

import json
import struct
from dataclasses import fields, is_dataclass
from typing import Any, get_args, get_type_hints

import numpy as np

from octavo.engine.ranks.messages import Message

_LENGTH = struct.Struct("<Q")
_SCALARS = frozenset({type(None), bool, int, float, str})
_LONG_LIST = 64  # from here on, integers are faster as an array than as text
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _find_records(annotation: Any, found: dict[type, tuple[str, ...]]) -> None:
    """Adds each dataclass and named tuple in it, at any depth, with the names of its fields."""
    for argument in get_args(annotation):
        _find_records(argument, found)
    if not isinstance(annotation, type) or annotation in found:
        return
    if is_dataclass(annotation):
        found[annotation] = tuple(field.name for field in fields(annotation))
    elif hasattr(annotation, "_fields"):
        found[annotation] = annotation._fields
    else:
        return
    for hint in get_type_hints(annotation).values():
        _find_records(hint, found)


_FIELDS: dict[type, tuple[str, ...]] = {}
_find_records(Message, _FIELDS)
_RECORDS = {kind.__name__: kind for kind in _FIELDS}


def encode(message: Message) -> bytes:
    encoder = _Encoder()
    text = _to_json(encoder.encode(message)).encode()
    return b"".join([_LENGTH.pack(len(text)), text, *encoder.contents])


def decode(data: bytes) -> Any:
    [length] = _LENGTH.unpack_from(data)
    end = _LENGTH.size + length
    decoder = _Decoder(memoryview(data)[end:])
    return json.loads(data[_LENGTH.size : end], object_hook=decoder.decode)


class _Encoder:
    def __init__(self) -> None:
        self.contents: list[bytes] = []
        # The samples and beams of one request share it, and it may hold a prompt table.
        self._record_numbers: dict[int, int] = {}  # by id

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if kind is list:
            return self._list(value)
        if kind is np.ndarray:
            return {"array": [value.dtype.str, value.shape, self._attach(value.tobytes())]}
        for base in kind.__mro__:  # users may subclass `SamplingParams`
            if base in _FIELDS:
                return self._record(value, base)
        match value:
            case dict():
                return {"dict": [self._list(list(value)), self._list(list(value.values()))]}
            case tuple():
                return {"tuple": self._list(list(value))}
            case frozenset():
                return {"frozenset": self._list(list(value))}
            case bytes():
                return {"bytes": self._attach(value)}
            case np.ndarray():
                return self.encode(np.asarray(value))
            case np.generic():
                return value.item()
            case int() | float() | str():
                return value
        raise TypeError(f"a {kind.__name__} cannot be sent to another rank")

    def _list(self, values: list[Any]) -> Any:
        if not values:
            return values
        kinds = set(map(type, values))
        if kinds == {int} and len(values) >= _LONG_LIST:
            try:
                return {"integers": self._attach(struct.pack(f"<{len(values)}i", *values))}
            except struct.error:  # one needs more than 32 bits
                return values
        if kinds <= _SCALARS:
            return values
        return [self.encode(value) for value in values]

    def _record(self, record: Any, kind: type) -> dict[str, Any]:
        numbers = self._record_numbers
        if id(record) in numbers:
            return {"again": numbers[id(record)]}
        values = self._list([getattr(record, name) for name in _FIELDS[kind]])
        numbers[id(record)] = len(numbers)  # after its fields, as the decoder meets them
        return {kind.__name__: values}

    def _attach(self, content: bytes) -> int:
        self.contents.append(content)
        return len(content)


class _Decoder:
    def __init__(self, contents: memoryview) -> None:
        self._contents = contents
        self._records: list[Any] = []

    def decode(self, tagged: dict[str, Any]) -> Any:
        [(tag, value)] = tagged.items()
        match tag:
            case "array":
                dtype, shape, size = value
                return np.frombuffer(self._take(size), dtype).reshape(shape).copy()  # writable
            case "tuple":
                return tuple(value)
            case "dict":
                return dict(zip(*value, strict=True))
            case "frozenset":
                return frozenset(value)
            case "bytes":
                return bytes(self._take(value))
            case "integers":
                return np.frombuffer(self._take(value), "<i4").tolist()
            case "again":
                return self._records[value]
        if tag not in _RECORDS:
            raise ValueError(f"{tag!r} is not a type that ranks send")
        self._records.append(_build(_RECORDS[tag], value))
        return self._records[-1]

    def _take(self, size: int) -> memoryview:
        content = self._contents[:size]
        self._contents = self._contents[size:]
        return content


def _build(kind: type, values: list[Any]) -> Any:
    if issubclass(kind, tuple):
        return kind(*values)
    record: Any = object.__new__(kind)  # its values were checked when the original was made
    for name, value in zip(_FIELDS[kind], values, strict=True):
        object.__setattr__(record, name, value)
    return record
