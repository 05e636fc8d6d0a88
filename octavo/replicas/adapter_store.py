"""Adapters that every gateway and replica of a model can reach, those that start later too."""

import threading
import time
from collections.abc import Iterator, MutableMapping
from itertools import count
from typing import NamedTuple

from ray.experimental import internal_kv

from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError
from octavo.replicas import wire

_PIECE_BYTES = 2**25  # Ray limits the size of a message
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
            if f"weights/{adapter.digest}/0" not in self._storage:
                data = wire.pack(adapter)
                starts = list(enumerate(range(0, len(data), _PIECE_BYTES)))
                for index, start in reversed(starts):  # the first piece says "whole"
                    self._storage[f"weights/{adapter.digest}/{index}"] = data[
                        start : start + _PIECE_BYTES
                    ]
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
        pieces = (self._storage.get(f"weights/{adapter.digest}/{index}") for index in count())
        try:
            whole: Adapter = wire.unpack(b"".join(iter(pieces.__next__, None)))
        except ValueError:
            raise InvalidRequestError(
                "lora", "was unloaded or evicted before the request started"
            ) from None
        return whole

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
                for piece in self._keys(f"weights/{digest}/"):
                    self._storage.pop(f"weights/{digest}/{piece}", None)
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
