"""Sliding-window attention."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from octavo.engine.cache.tokens import Tokens
from octavo.engine.cache_groups import max_window_blocks


@dataclass(frozen=True, slots=True)
class WindowPolicy:
    """Keeps a window and a step. The blocks that it lets go stay in the prefix cache."""

    block_size: int
    window: int  # a query sees this many positions, its own included
    token_budget: int

    def keys(self, tokens: Tokens) -> list[bytes]:
        return tokens.keys()

    def needed(self, tokens: Tokens, start: int, end: int) -> range:
        return range(self._first_visible_block(start), math.ceil(end / self.block_size))

    def reserved(self, tokens: Tokens, start: int, end: int) -> range:
        most = max_window_blocks(self.window, self.token_budget, self.block_size)
        return self.needed(tokens, start, end)[:most]

    def num_filled(self, tokens: Tokens, position: int) -> int:
        return position // self.block_size

    def resumable(self, is_cached: Callable[[int], bool], limit: int, rerun_from: int) -> int:
        """Only the last window of a prefix has to be cached."""
        # Cached blocks far beyond the start would all have to be held until they are reached.
        length = min(limit, rerun_from // self.block_size + 1)
        index = length - 1
        while index >= self._first_visible_block(min(length * self.block_size, rerun_from)):
            if not is_cached(index):
                length = index
            index -= 1
        return length

    def _first_visible_block(self, position: int) -> int:
        return max(position + 1 - self.window, 0) // self.block_size
