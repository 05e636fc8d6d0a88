"""A sequence's tokens, and the keys of the blocks that they fill."""

import math
from bisect import bisect_left
from copy import copy

from octavo.engine.cache.keys import Content, encoder_keys, extend_keys


class Tokens:
    """Outlives a preemption, so that no block is hashed twice."""

    __slots__ = ("_block_size", "_keys", "_root_key", "encoder_length", "ids", "prompt_length")

    def __init__(
        self,
        prompt: list[int],
        output: list[int],
        encoder_length: int,
        root_key: bytes,
        block_size: int,
    ) -> None:
        self.ids = prompt + output  # it only grows
        self.prompt_length = len(prompt)
        self.encoder_length = encoder_length
        self._root_key = root_key
        self._block_size = block_size
        self._keys: list[bytes] = []

    @property
    def num_generated(self) -> int:
        return len(self.ids) - self.prompt_length

    @property
    def num_encoder_blocks(self) -> int:
        return math.ceil(self.encoder_length / self._block_size)

    def keys(self) -> list[bytes]:
        """One for each full block of `ids`."""
        if len(self._keys) < len(self.ids) // self._block_size:
            extend_keys(self._keys, self._root_key, self.ids, self._block_size)
        return self._keys

    def content(self, index: int, end: int | None = None) -> Content:
        """Of a block, as far as `ids` go, or up to the position `end` inside it."""
        parent = self.keys()[index - 1] if index else self._root_key
        start = index * self._block_size
        return Content.of(parent, self.ids[start : end or start + self._block_size])

    def shared_with(self, other: "Tokens") -> int:
        """How many leading tokens have the same KV in both."""
        if self._root_key != other._root_key:
            return 0
        ours = self.keys()
        theirs = other.keys()
        indices = range(min(len(ours), len(theirs)))
        length = self._block_size * bisect_left(indices, True, key=lambda i: ours[i] != theirs[i])
        end = min(len(self.ids), len(other.ids))
        while length < end and self.ids[length] == other.ids[length]:
            length += 1
        return length

    def encoder_keys(self) -> list[bytes]:
        return encoder_keys(self._root_key, self.num_encoder_blocks)

    def copy(self) -> "Tokens":
        clone = copy(self)
        clone.ids = list(self.ids)
        clone._keys = list(self._keys)
        return clone
