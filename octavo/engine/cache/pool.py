"""Reference-counted KV blocks, and the prefix cache over them."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from octavo.engine.cache.bloom_filter import BloomFilter
from octavo.engine.cache.branches import Branches
from octavo.engine.scores import TokenScores
from octavo.engine.step import NULL_BLOCK


class BlockPool:
    """A block that nobody holds stays findable by its key until its memory is needed."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.bloom_filter = BloomFilter()
        self.branches = Branches()
        self.on_eviction: Callable[[int], None] | None = None
        self._holders = [0] * (num_blocks + 1)
        # A stack, so that memory which was touched before is used first.
        self._blank = list(range(num_blocks, NULL_BLOCK, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}
        self._partial_keys: dict[int, list[bytes]] = {}  # by block, from before it was full
        self._scores_by_key: dict[bytes, TokenScores] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    @property
    def num_occupied(self) -> int:
        """The blocks that are not blank."""
        return self.num_blocks - len(self._blank)

    def allocate(self, count: int) -> list[int]:
        while len(self._blank) < count:
            oldest = next(iter(self._evictable))
            if self.on_eviction is not None:
                self.on_eviction(oldest)
            self._forget(oldest)
        blocks = [self._blank.pop() for _ in range(count)]
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def block_of(self, key: bytes) -> int:
        return self._block_by_key[key]

    def keys_of(self, block: int) -> list[bytes]:
        """Shortest first."""
        full = [self._key_by_block[block]] if block in self._key_by_block else []
        return self._partial_keys.get(block, []) + full

    def is_cached(self, key: bytes) -> bool:
        return key in self._block_by_key

    def has_one_holder(self, block: int) -> bool:
        return self._holders[block] == 1

    def is_private(self, block: int) -> bool:
        """Nobody but its holder has it, or can find it."""
        return self._holders[block] == 1 and block not in self._key_by_block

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
            elif block in self._partial_keys:  # it saves too little to displace a full one
                self._evictable[block] = None
                self._evictable.move_to_end(block, last=False)
            else:
                self._blank.append(block)

    def publish(self, key: bytes, block: int, ancestors: Iterable[bytes] = ()) -> None:
        """Make a full block findable. The first block to a key wins.

        For `ancestors`, see `BloomFilter.add`.
        """
        if key not in self._block_by_key:
            self._block_by_key[key] = block
            self._key_by_block[block] = key
            self.bloom_filter.add(key, ancestors)

    def publish_from(self, other: "BlockPool", source: int, block: int) -> None:
        """Publish a copy of another tier's block, with all that is kept beside it."""
        for key in other.keys_of(source):
            if key == other._key_by_block.get(source):
                self.publish(key, block, other.bloom_filter.ancestors_of(key))
            else:
                self.publish_partial(key, block)
            content = other.branches.content_of(key)
            if content is not None:
                self.branches.add(key, content)
            scores = other.scores_of(key, top_k=0)
            if scores is not None:
                self.keep_scores(key, scores)

    def publish_partial(self, key: bytes, block: int) -> None:
        """The same for the tokens that a block has so far. Routers do not hear of it."""
        if key not in self._block_by_key:
            self._block_by_key[key] = block
            self._partial_keys.setdefault(block, []).append(key)

    def keep_scores(self, key: bytes, scores: TokenScores) -> None:
        """Those of a published block's own tokens, unless it has as many alternatives already."""
        if self.scores_of(key, scores.top_k) is None:
            self._scores_by_key[key] = scores

    def scores_of(self, key: bytes, top_k: int) -> TokenScores | None:
        """Unless they are missing, or have fewer alternatives."""
        scores = self._scores_by_key.get(key)
        return None if scores is None or scores.top_k < top_k else scores

    def forget_all(self) -> None:
        """Empty the prefix cache. Those who hold blocks keep them."""
        for block in self._key_by_block.keys() | self._partial_keys.keys():
            self._forget(block)

    def _forget(self, block: int) -> None:
        keys = self.keys_of(block)
        self._partial_keys.pop(block, None)
        if block in self._key_by_block:
            self.bloom_filter.remove(self._key_by_block.pop(block))
        for key in keys:
            del self._block_by_key[key]
            self.branches.discard(key)
            self._scores_by_key.pop(key, None)
        if block in self._evictable:
            del self._evictable[block]
            self._blank.append(block)
