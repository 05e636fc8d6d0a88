"""Finds and publishes the blocks of all cache groups by their keys."""

from octavo.engine.cache.allocation import Allocation
from octavo.engine.cache.policies.interface import CachePolicy
from octavo.engine.cache.pool import BlockPool
from octavo.engine.cache.prompt_scores import PromptScores
from octavo.engine.cache.tokens import Tokens
from octavo.engine.limits import Limits
from octavo.engine.scores import TokenScores
from octavo.engine.step import NULL_BLOCK


class PrefixCache:
    """Blocks are published as soon as their work is planned, not when it is done.

    Requests that arrive together then compute a shared prefix once. This is sound because steps run
    in order, and every layer stores all of a step's KV before it attends.

    Scores are kept with the blocks of group 0, which is a full one if the model has any.
    """

    def __init__(
        self, pool: BlockPool, policies: list[CachePolicy], limits: Limits, enabled: bool
    ) -> None:
        self.epoch = 0  # counts resets
        self._pool = pool
        self._policies = policies
        self._block_size = limits.block_size
        self._enabled = enabled
        self._has_only_windows = limits.cache_groups[0].kind == "window"
        # Each group has its own KV for the same tokens. A suffix tells their keys apart, and leaves
        # them the one bit of the Bloom filter that routers look at.
        self._suffixes = [b"", *(b"/%d" % group for group in range(1, len(policies)))]

    def longest_hit(self, tokens: Tokens, rerun_from: int) -> int:
        """The most blocks after which every group can resume."""
        length = len(tokens.keys())
        group = 0
        num_agreed = 0
        # A window that can resume at some length may be unable to at a shorter one.
        while num_agreed < len(self._policies):
            resumable = self._resumable(group, tokens, length, rerun_from)
            num_agreed = num_agreed + 1 if resumable == length else 1
            length = resumable
            group = (group + 1) % len(self._policies)
        return length

    def acquire(self, group: int, tokens: Tokens, indices: range) -> list[int]:
        """Hold all of these blocks of a group, or none if one is not cached."""
        keys = self._policies[group].keys(tokens)
        suffix = self._suffixes[group]
        blocks = self._pool.acquire_prefix(keys[index] + suffix for index in indices)
        if len(blocks) < len(indices):
            self._pool.release(blocks)
            return []
        return blocks

    def scores(self, tokens: Tokens, first_block: int, top_k: int) -> list[TokenScores]:
        """Block by block from `first_block`, for as long as they are cached."""
        return self._pool.prefix_scores(tokens.keys()[first_block:], top_k)

    def publish_encoder_blocks(self, allocation: Allocation) -> None:
        """Only an encoder's group has blocks that are filled before position 0."""
        if self._enabled:
            for group, policy in enumerate(self._policies):
                self._publish(allocation, group, range(policy.num_filled(allocation.tokens, 0)))

    def publish(self, allocation: Allocation, scores: PromptScores | None = None) -> None:
        """Publish the blocks that are full of known tokens whose KV is planned."""
        tokens = allocation.tokens
        end = min(allocation.num_computed, len(tokens.ids))
        num_full = end // self._block_size
        if num_full <= allocation.num_published:
            return
        if not self._enabled or allocation.epoch != self.epoch:
            return
        start = allocation.num_published * self._block_size
        for group, policy in enumerate(self._policies):
            indices = range(policy.num_filled(tokens, start), policy.num_filled(tokens, end))
            self._publish(allocation, group, indices, scores if group == 0 else None)
        allocation.num_published = num_full

    def reset(self) -> None:
        """Running sequences keep their blocks, but publish no more: their prefixes are stale."""
        self.epoch += 1
        self._pool.forget_all()

    def _resumable(self, group: int, tokens: Tokens, limit: int, rerun_from: int) -> int:
        keys = tokens.keys()
        suffix = self._suffixes[group]

        def is_cached(index: int) -> bool:
            return self._pool.is_cached(keys[index] + suffix)

        return self._policies[group].resumable(is_cached, limit, rerun_from)

    def _publish(
        self, allocation: Allocation, group: int, indices: range, scores: PromptScores | None = None
    ) -> None:
        if not indices:
            return
        keys = self._policies[group].keys(allocation.tokens)
        table = allocation.tables[group]
        for index in indices:
            if table[index] == NULL_BLOCK:  # a short window left it before its tokens were known
                continue
            key = keys[index] + self._suffixes[group]
            block_scores = None if scores is None else scores.of_block(index)
            if group == 0 and self._has_only_windows:
                ancestors = (keys[earlier] for earlier in reversed(range(index)))
                self._pool.publish(key, table[index], block_scores, ancestors)
            else:
                self._pool.publish(key, table[index], block_scores)
