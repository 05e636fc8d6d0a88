"""Reference-counted KV blocks, and the prefix cache over them."""

from collections import OrderedDict
from collections.abc import Iterable

from octavo.engine.cache.bloom_filter import BloomFilter
from octavo.engine.scores import TokenScores
from octavo.engine.step import NULL_BLOCK


class BlockPool:
    """A block that nobody holds stays findable by its key until its memory is needed."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.bloom_filter = BloomFilter()
        self._holders = [0] * (num_blocks + 1)
        # A stack, so that memory which was touched before is used first.
        self._blank = list(range(num_blocks, NULL_BLOCK, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}
        self._scores_by_key: dict[bytes, TokenScores] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def allocate(self, count: int) -> list[int]:
        while len(self._blank) < count:
            self._forget(next(iter(self._evictable)))
        blocks = [self._blank.pop() for _ in range(count)]
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def is_cached(self, key: bytes) -> bool:
        return key in self._block_by_key

    def has_one_holder(self, block: int) -> bool:
        return self._holders[block] == 1

    def acquire_prefix(self, keys: Iterable[bytes]) -> list[int]:
        """Hold the cached blocks for `keys`, up to the first miss."""
        blocks = []
        for key in keys:
            block = self._block_by_key.get(key)
            if block is None:
                break
            self._holders[block] += 1
            self._evictable.pop(block, None)
            blocks.append(block)
        return blocks

    def share(self, blocks: Iterable[int]) -> None:
        """Add a holder to blocks that have one."""
        for block in blocks:
            self._holders[block] += 1

    def release(self, blocks: list[int]) -> None:
        # Last block first: a tail is useless without its head, so it should be evicted sooner.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if block in self._key_by_block:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def publish(
        self,
        key: bytes,
        block: int,
        scores: TokenScores | None = None,
        ancestors: Iterable[bytes] = (),
    ) -> None:
        """Make a block findable, with its own tokens' scores. The first block to a key wins.

        For `ancestors`, see `BloomFilter.add`.
        """
        if key not in self._block_by_key:
            self._block_by_key[key] = block
            self._key_by_block[block] = key
            self.bloom_filter.add(key, ancestors)
        if scores is not None and not self.prefix_scores([key], scores.top_k):
            self._scores_by_key[key] = scores

    def prefix_scores(self, keys: Iterable[bytes], top_k: int) -> list[TokenScores]:
        """The scores kept for `keys`, up to the first that are missing or too narrow."""
        found = []
        for key in keys:
            scores = self._scores_by_key.get(key)
            if scores is None or scores.top_k < top_k:
                break
            found.append(scores)
        return found

    def forget_all(self) -> None:
        """Empty the prefix cache. Those who hold blocks keep them."""
        for block in list(self._key_by_block):
            self._forget(block)

    def _forget(self, block: int) -> None:
        key = self._key_by_block.pop(block)
        del self._block_by_key[key]
        self.bloom_filter.remove(key)
        self._scores_by_key.pop(key, None)
        if block in self._evictable:
            del self._evictable[block]
            self._blank.append(block)
