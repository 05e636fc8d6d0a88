"""What the cache manager asks about a group."""

from collections.abc import Callable
from typing import Protocol

from octavo.engine.cache.tokens import Tokens


class CachePolicy(Protocol):
    """Holds no state. Positions are the decoder's, and ranges index the group's block table."""

    def keys(self, tokens: Tokens) -> list[bytes]:
        """Of the blocks that the known tokens fill."""

    def needed(self, tokens: Tokens, start: int, end: int) -> range:
        """The blocks that a span reads or writes. No later span needs those before them."""

    def reserved(self, tokens: Tokens, start: int, end: int) -> range:
        """The blocks to take at admission, to run these positions in steps with no more memory."""

    def num_filled(self, tokens: Tokens, position: int) -> int:
        """How many blocks never change again, once all before `position` is computed."""

    def resumable(self, is_cached: Callable[[int], bool], limit: int, rerun_from: int) -> int:
        """The longest prefix, of at most `limit` blocks, that the group need not compute.

        The sequence starts at the end of that prefix or at position `rerun_from`, if earlier.
        """
