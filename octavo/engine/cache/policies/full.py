"""Attention over the whole context."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from octavo.engine.cache.tokens import Tokens


@dataclass(frozen=True, slots=True)
class FullPolicy:
    """Keeps every block until the sequence ends."""

    block_size: int

    def keys(self, tokens: Tokens) -> list[bytes]:
        return tokens.keys()

    def needed(self, tokens: Tokens, start: int, end: int) -> range:
        return range(math.ceil(end / self.block_size))

    def reserved(self, tokens: Tokens, start: int, end: int) -> range:
        return self.needed(tokens, start, end)

    def num_filled(self, tokens: Tokens, position: int) -> int:
        return position // self.block_size

    def resumable(self, is_cached: Callable[[int], bool], limit: int, rerun_from: int) -> int:
        for index in range(limit):
            if not is_cached(index):
                return index
        return limit
