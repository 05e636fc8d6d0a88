"""Adapters that every gateway and replica of a model can reach, those that start later too."""

import io
import threading
import time
from collections.abc import Iterator, MutableMapping
from itertools import count
from typing import NamedTuple

from ray.experimental import internal_kv

from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError
from octavo.replicas.process import wire

_PIECE_BYTES = 2**24  # Ray limits the size of a message
_MAX_ENTRIES = 1024


class _Entry(NamedTuple):
    adapter: Adapter  # without weights
    pinned: bool


class AdapterStore:
    """Names, and the weights that they refer to. Unless pinned, the least recently used go.

    Weights outlive their name until room is needed, for the requests that are on their way.
    """

    def __init__(self, storage: MutableMapping[str, bytes], max_bytes: int) -> None:
        self._storage = storage
        self._max_bytes = max_bytes
        self._putting = threading.Lock()

    def put(self, name: str, adapter: Adapter, param: str, pinned: bool = False) -> Adapter:
        """Returns it without its weights. The name changes last, and at once."""
        with self._putting:
            self._make_room(name, adapter, param)
            self._touch(adapter)
            if f"frames/{adapter.digest}/0" not in self._storage:
                self._put_weights(adapter)
            self._storage[f"names/{name}"] = wire.pack([adapter.without_weights(), pinned])
        return adapter.without_weights()

    def get(self, name: str) -> Adapter | None:
        """Without its weights."""
        if (entry := self._entry(name)) is None:
            return None
        self._touch(entry.adapter)
        return entry.adapter

    def names(self, prefix: str) -> list[str]:
        return self._keys(f"names/{prefix}")

    def remove(self, name: str) -> None:
        self._storage.pop(f"names/{name}", None)

    def with_weights(self, adapter: Adapter) -> Adapter:
        pieces = (self._storage.get(f"frames/{adapter.digest}/{index}") for index in count())
        frames = io.BytesIO(b"".join(iter(pieces.__next__, None)))
        whole: Adapter | None = next(wire.read_frames(frames), None)
        if whole is None:
            raise InvalidRequestError("lora", "was unloaded or evicted before the request started")
        return whole

    def _put_weights(self, adapter: Adapter) -> None:
        frames = io.BytesIO()
        for frame in wire.framed(adapter):
            frames.write(frame)
        data = frames.getbuffer()
        starts = list(enumerate(range(0, len(data), _PIECE_BYTES)))
        for index, start in reversed(starts):  # the first piece says "whole"
            piece = bytes(data[start : start + _PIECE_BYTES])
            self._storage[f"frames/{adapter.digest}/{index}"] = piece

    def _make_room(self, name: str, adapter: Adapter, param: str) -> None:
        entries = {n: entry for n in self.names("") if n != name and (entry := self._entry(n))}
        kept = {e.adapter.digest: e.adapter.num_bytes for e in entries.values() if e.pinned}
        kept[adapter.digest] = adapter.num_bytes
        spare_bytes = self._max_bytes - sum(kept.values())
        if spare_bytes < 0 or sum(entry.pinned for entry in entries.values()) >= _MAX_ENTRIES:
            raise InvalidRequestError(
                param, "does not fit beside the loaded adapters (max_lora_bytes)"
            )
        uses = {
            d: wire.unpack(data)
            for d in self._keys("uses/")
            if (data := self._storage.get(f"uses/{d}"))
        }
        named = {entry.adapter.digest for entry in entries.values()}
        ranked = sorted(uses.keys() - kept, key=lambda d: (d in named, uses[d][0]), reverse=True)
        for place, digest in enumerate(ranked):
            spare_bytes -= uses[digest][1]
            if spare_bytes < 0 or place >= _MAX_ENTRIES:
                for other in (n for n, entry in entries.items() if entry.adapter.digest == digest):
                    self.remove(other)
                for piece in self._keys(f"frames/{digest}/"):
                    self._storage.pop(f"frames/{digest}/{piece}", None)
                self._storage.pop(f"uses/{digest}", None)

    def _touch(self, adapter: Adapter) -> None:
        self._storage[f"uses/{adapter.digest}"] = wire.pack([time.time(), adapter.num_bytes])

    def _entry(self, name: str) -> _Entry | None:
        data = self._storage.get(f"names/{name}")
        return _Entry(*wire.unpack(data)) if data else None

    def _keys(self, prefix: str) -> list[str]:
        return sorted(
            key.removeprefix(prefix) for key in list(self._storage) if key.startswith(prefix)
        )


class RayStorage(MutableMapping[str, bytes]):
    """One deployment's part of Ray's key-value store, which lives on the head node."""

    def __init__(self, application: str, deployment: str) -> None:
        self._prefix = f"octavo/{application}/{deployment}/adapters/"

    def __getitem__(self, key: str) -> bytes:
        if (value := internal_kv._internal_kv_get(self._prefix + key)) is None:
            raise KeyError(key)
        return bytes(value)

    def __contains__(self, key: object) -> bool:
        return bool(internal_kv._internal_kv_exists(f"{self._prefix}{key}"))

    def __setitem__(self, key: str, value: bytes) -> None:
        internal_kv._internal_kv_put(self._prefix + key, value)

    def __delitem__(self, key: str) -> None:
        internal_kv._internal_kv_del(self._prefix + key)

    def __iter__(self) -> Iterator[str]:
        keys = internal_kv._internal_kv_list(self._prefix)
        return (key.decode().removeprefix(self._prefix) for key in keys)

    def __len__(self) -> int:
        return sum(1 for _ in self)
