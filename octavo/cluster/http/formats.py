"""How replies are written: JSON and server-sent events, or msgpack."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack
import numpy as np

_LOWEST = -9999.0  # JSON has no infinity


class Format(NamedTuple):
    media_type: str
    stream_media_type: str
    whole: Callable[[Any], bytes]
    event: Callable[[Any], bytes]
    end_of_stream: bytes


def _as_json(content: Any) -> bytes:
    # ASCII only: some clients also split lines at U+2028 and U+0085.
    return json.dumps(content, allow_nan=False, separators=(",", ":"), default=_as_list).encode()


def _as_list(array: np.ndarray) -> list[Any]:
    """A row of logits at a time, so that other threads get their turns."""
    if array.ndim > 1 and array.shape[1] > 1024:
        return list(array)
    values: list[Any] = np.nan_to_num(array, nan=_LOWEST, neginf=_LOWEST).tolist()
    return values


def _as_msgpack(content: Any) -> bytes:
    data: bytes = msgpack.packb(content, default=_as_bytes, unicode_errors="backslashreplace")
    return data


def _as_bytes(array: np.ndarray) -> dict[str, Any]:
    return {"dtype": array.dtype.str, "shape": array.shape, "data": array.tobytes()}


JSON = Format(
    "application/json",
    "text/event-stream",
    _as_json,
    lambda content: b"data: %s\n\n" % _as_json(content),
    b"data: [DONE]\n\n",
)
MSGPACK = Format("application/msgpack", "application/msgpack", _as_msgpack, _as_msgpack, b"")
