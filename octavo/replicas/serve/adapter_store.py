"""Adapters that every gateway and replica of a model can reach, those that start later too."""

import io
import threading
import time
from collections.abc import MutableMapping
from itertools import count
from typing import NamedTuple

from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError
from octavo.replicas.process import wire
from octavo.replicas.serve.ray_internals import KeyValueStore

_PIECE_BYTES = 2**24  # Ray limits the size of a message
_MAX_ENTRIES = 1024
_FORMAT = 2  # Ray's store outlives an application, so it may hold an older Octavo's entries


class _Entry(NamedTuple):
    adapter: Adapter  # without weights
    pinned: bool


class _Use(NamedTuple):
    time: float
    num_bytes: int


class AdapterStore:
    """Names, and the weights that they refer to. Unless pinned, the least recently used go.

    Weights outlive their name until room is needed, for the requests that are on their way.
    """

    def __init__(self, storage: MutableMapping[str, bytes], max_bytes: int) -> None:
        self._storage = storage
        self._max_bytes = max_bytes
        self._putting = threading.Lock()

    def put(self, name: str, adapter: Adapter, param: str, pinned: bool = False) -> Adapter:
        """Returns it without its weights. No reader finds the name before the weights."""
        with self._putting:
            self._make_room(name, adapter, param)
            self._touch(adapter)
            if f"frames/{adapter.digest}/0" not in self._storage:
                self._put_weights(adapter)
            self._storage[f"names/{name}"] = wire.pack([adapter.without_weights(), pinned])
        return adapter.without_weights()

    def get(self, name: str) -> Adapter | None:
        """Without its weights."""
        entry = self._entry(name)
        if entry is None:
            return None
        self._touch(entry.adapter)
        return entry.adapter

    def names(self, prefix: str) -> list[str]:
        return self._keys(f"names/{prefix}")

    def remove(self, name: str) -> None:
        self._storage.pop(f"names/{name}", None)

    def with_weights(self, adapter: Adapter) -> Adapter:
        frames = io.BytesIO()
        for index in count():
            piece = self._storage.get(f"frames/{adapter.digest}/{index}")
            if piece is None:
                break
            frames.write(piece)
        frames.seek(0)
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
        for index, start in reversed(starts):  # once piece 0 is there, so are all the others
            piece = bytes(data[start : start + _PIECE_BYTES])
            self._storage[f"frames/{adapter.digest}/{index}"] = piece

    def _make_room(self, name: str, adapter: Adapter, param: str) -> None:
        others = self._entries()
        others.pop(name, None)
        pinned = [entry.adapter for entry in others.values() if entry.pinned]
        kept_bytes = {each.digest: each.num_bytes for each in [*pinned, adapter]}
        spare_bytes = self._max_bytes - sum(kept_bytes.values())
        if spare_bytes < 0 or len(pinned) >= _MAX_ENTRIES:
            raise InvalidRequestError(
                param, "does not fit beside the loaded adapters (max_lora_bytes)"
            )

        uses = self._uses()
        named = {entry.adapter.digest for entry in others.values()}
        # Weights that have a name are worth keeping more than those without; then, recent ones.
        best_first = sorted(
            uses.keys() - kept_bytes,
            key=lambda digest: (digest in named, uses[digest].time),
            reverse=True,
        )
        for place, digest in enumerate(best_first):
            spare_bytes -= uses[digest].num_bytes
            if spare_bytes < 0 or place >= _MAX_ENTRIES:
                self._evict(digest, others)

    def _evict(self, digest: str, entries: dict[str, _Entry]) -> None:
        for name, entry in entries.items():
            if entry.adapter.digest == digest:
                self.remove(name)
        for piece in self._keys(f"frames/{digest}/"):
            self._storage.pop(f"frames/{digest}/{piece}", None)
        self._storage.pop(f"uses/{digest}", None)

    def _entries(self) -> dict[str, _Entry]:
        """Another gateway may remove a key between its listing and its reading."""
        entries = {name: self._entry(name) for name in self.names("")}
        return {name: entry for name, entry in entries.items() if entry is not None}

    def _uses(self) -> dict[str, _Use]:
        packed = {digest: self._storage.get(f"uses/{digest}") for digest in self._keys("uses/")}
        return {digest: _Use(*wire.unpack(data)) for digest, data in packed.items() if data}

    def _touch(self, adapter: Adapter) -> None:
        self._storage[f"uses/{adapter.digest}"] = wire.pack([time.time(), adapter.num_bytes])

    def _entry(self, name: str) -> _Entry | None:
        data = self._storage.get(f"names/{name}")
        return _Entry(*wire.unpack(data)) if data else None

    def _keys(self, prefix: str) -> list[str]:
        return sorted(
            key.removeprefix(prefix) for key in list(self._storage) if key.startswith(prefix)
        )


def shared_storage(application: str, deployment: str) -> MutableMapping[str, bytes]:
    return KeyValueStore(f"octavo/{application}/{deployment}/adapters-{_FORMAT}/")
