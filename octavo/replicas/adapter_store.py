"""Adapters that every gateway and replica of a model can reach, those that start later too."""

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
_RECENCY_S = 1


class _Entry(NamedTuple):
    adapter: Adapter  # without weights
    pinned: bool
    used_at: float


class AdapterStore:
    """Names, and the weights that they refer to. Unless pinned, the least recently used go."""

    def __init__(self, storage: MutableMapping[str, bytes], max_bytes: int) -> None:
        self._storage = storage
        self._max_bytes = max_bytes

    def put(self, name: str, adapter: Adapter, param: str, pinned: bool = False) -> Adapter:
        """Returns it without its weights."""
        others = {
            other: e for other in self.names("") if other != name and (e := self._entry(other))
        }
        evictable = sorted(
            (n for n in others if not others[n].pinned), key=lambda n: others[n].used_at
        )
        num_evicted = 0
        while not self._fits([adapter, *(entry.adapter for entry in others.values())]):
            if num_evicted == len(evictable):
                raise InvalidRequestError(
                    param, "does not fit beside the loaded adapters (max_lora_bytes)"
                )
            del others[evictable[num_evicted]]
            num_evicted += 1
        old = self._entry(name)
        for other in evictable[:num_evicted] + [name] * bool(
            old and old.adapter.digest != adapter.digest
        ):
            self.remove(other)
        if f"weights/{adapter.digest}/0" not in self._storage:
            data = wire.pack(adapter)
            for index in reversed(
                range(-(-len(data) // _PIECE_BYTES))
            ):  # the first one says "whole"
                piece = data[index * _PIECE_BYTES : (index + 1) * _PIECE_BYTES]
                self._storage[f"weights/{adapter.digest}/{index}"] = piece
        self._write(name, adapter.without_weights(), pinned)
        return adapter.without_weights()

    def get(self, name: str) -> Adapter | None:
        """Without its weights."""
        if (entry := self._entry(name)) is None:
            return None
        if not entry.pinned and time.time() - entry.used_at > _RECENCY_S:
            self._write(name, entry.adapter, pinned=False)
        return entry.adapter

    def names(self, prefix: str) -> list[str]:
        keys = (key for key in list(self._storage) if key.startswith(f"names/{prefix}"))
        return sorted(key.removeprefix(f"names/{prefix}") for key in keys)

    def remove(self, name: str) -> bool:
        if (entry := self._entry(name)) is None:
            return False
        self._storage.pop(f"names/{name}", None)
        digest = entry.adapter.digest
        if all(
            other.adapter.digest != digest
            for other in filter(None, map(self._entry, self.names("")))
        ):
            for key in [key for key in list(self._storage) if key.startswith(f"weights/{digest}/")]:
                self._storage.pop(key, None)
        return True

    def with_weights(self, adapter: Adapter) -> Adapter:
        pieces = (self._storage.get(f"weights/{adapter.digest}/{index}") for index in count())
        try:
            whole: Adapter = wire.unpack(b"".join(iter(pieces.__next__, None)))
        except ValueError:
            raise InvalidRequestError(
                "lora", "was unloaded or evicted before the request started"
            ) from None
        return whole

    def _fits(self, adapters: list[Adapter]) -> bool:
        sizes = {adapter.digest: adapter.num_bytes for adapter in adapters}
        return len(adapters) <= _MAX_ENTRIES and sum(sizes.values()) <= self._max_bytes

    def _entry(self, name: str) -> _Entry | None:
        data = self._storage.get(f"names/{name}")
        return _Entry(*wire.unpack(data)) if data else None

    def _write(self, name: str, adapter: Adapter, pinned: bool) -> None:
        self._storage[f"names/{name}"] = wire.pack([adapter, pinned, time.time()])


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
