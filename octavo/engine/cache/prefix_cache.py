"""Finds and publishes the blocks of all cache groups by their keys."""

from collections.abc import Iterable
from typing import NamedTuple

from octavo.engine.cache.allocation import Allocation
from octavo.engine.cache.branches import Match
from octavo.engine.cache.host import HostTier
from octavo.engine.cache.keys import Content
from octavo.engine.cache.policies.interface import CachePolicy
from octavo.engine.cache.pool import BlockPool
from octavo.engine.cache.prompt_scores import PromptScores
from octavo.engine.cache.tokens import Tokens
from octavo.engine.limits import Limits
from octavo.engine.scores import TokenScores
from octavo.engine.step import NULL_BLOCK

# Unrelated prompts begin alike too, and a token or two are not worth a copy in every layer.
_FEWEST_AT_START = 4


class PartialHit(NamedTuple):
    """The beginning of a block. It is copied and not shared, since the sequence writes the rest."""

    length: int  # in tokens
    blocks: dict[int, int]  # of the device, by group
    on_host: dict[int, bytes]  # the other groups' keys


class Acquired(NamedTuple):
    """A group's part of a hit."""

    blocks: list[int]  # those on the device are held; NULL_BLOCK stands for each of the others
    on_host: dict[int, bytes]  # the keys of the others, by index in the block table


class PrefixCache:
    """Blocks are published as soon as their work is planned, not when it is done.

    Requests that arrive together then compute a shared prefix once. This is sound because steps run
    in order, and every layer stores all of a step's KV before it attends.

    Scores are kept with the blocks of group 0, which is a full one if the model has any.
    """

    def __init__(
        self,
        pool: BlockPool,
        host: HostTier,
        policies: list[CachePolicy],
        limits: Limits,
        enabled: bool,
    ) -> None:
        self.epoch = 0  # counts resets
        self._pool = pool
        self._host = host
        self._policies = policies
        self._block_size = limits.block_size
        self._enabled = enabled
        self._has_only_windows = limits.cache_groups[0].kind == "window"
        # Each group has its own KV for the same tokens. A suffix tells their keys apart, and leaves
        # them the one bit of the Bloom filter that routers look at.
        self._suffixes = [b"", *(b"/%d" % group for group in range(1, len(policies)))]
        self._decoder_groups = [
            index for index, group in enumerate(limits.cache_groups) if group.kind != "encoder"
        ]

    def longest_hit(self, tokens: Tokens, rerun_from: int) -> int:
        """The most blocks after which every group can resume, from either tier."""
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

    def partial_hit(self, tokens: Tokens, index: int, most: int) -> PartialHit:
        """The longest beginning of a block, of at most `most` tokens, that every group has."""
        fewest = 1 if index else _FEWEST_AT_START
        for length, key in self._nearest(tokens.content(index)):
            hit = PartialHit(min(length, most), {}, {})
            for group in self._decoder_groups:
                own = key + self._suffixes[group]
                # A step makes its copies before its loads.
                if self._pool.is_cached(own) and not self._host.is_loading(own):
                    hit.blocks[group] = self._pool.block_of(own)
                elif self._host.pool.is_cached(own):
                    hit.on_host[group] = own
            is_whole = len(hit.blocks) + len(hit.on_host) == len(self._decoder_groups)
            if is_whole and hit.length >= fewest:
                return hit
        return PartialHit(0, {}, {})

    def acquire(self, group: int, tokens: Tokens, indices: range) -> Acquired:
        """All of these blocks of a group, or none if one is not cached."""
        suffix = self._suffixes[group]
        keys = [key + suffix for key in self._policies[group].keys(tokens)[: indices.stop]]
        on_host = {index: keys[index] for index in indices if not self._pool.is_cached(keys[index])}
        if not all(map(self._host.pool.is_cached, on_host.values())):
            return Acquired([], {})
        held = iter(self._pool.acquire_prefix(keys[i] for i in indices if i not in on_host))
        blocks = [NULL_BLOCK if index in on_host else next(held) for index in indices]
        return Acquired(blocks, on_host)

    def scores(self, tokens: Tokens, first_block: int, top_k: int) -> list[TokenScores]:
        """Block by block from `first_block`, for as long as they are cached."""
        found = []
        for key in tokens.keys()[first_block:]:
            scores = self._scores_of(key, top_k)
            if scores is None:
                break
            found.append(scores)
        return found

    def partial_scores(self, tokens: Tokens, index: int, top_k: int) -> TokenScores | None:
        """Those of the longest beginning of a block that has any."""
        for length, key in self._nearest(tokens.content(index)):
            scores = self._scores_of(key, top_k)
            if scores is not None:
                return scores.view(0, length, top_k)
        return None

    def accepts(self, allocation: Allocation) -> bool:
        """Whether what it computes may be published."""
        return self._enabled and allocation.epoch == self.epoch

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
        if not self.accepts(allocation):
            return
        start = allocation.num_published * self._block_size
        for group, policy in enumerate(self._policies):
            indices = range(policy.num_filled(tokens, start), policy.num_filled(tokens, end))
            self._publish(allocation, group, indices, scores)
        allocation.num_published = num_full

    def publish_partial(self, allocation: Allocation, scores: PromptScores | None = None) -> None:
        """Publish the block after those, as far as it is known. What is in it never changes."""
        end = min(allocation.num_computed, len(allocation.tokens.ids))
        index, length = divmod(end, self._block_size)
        if not length or not self.accepts(allocation):
            return
        blocks = {group: allocation.tables[group][index] for group in self._decoder_groups}
        if NULL_BLOCK in blocks.values():
            return
        content = allocation.tokens.content(index, end)
        key = content.key()
        for group, block in blocks.items():
            self._pool.publish_partial(key + self._suffixes[group], block)
        self._describe(key, content, index, scores)

    def reset(self) -> None:
        """Running sequences keep their blocks, but publish no more: their prefixes are stale."""
        self.epoch += 1
        self._pool.forget_all()
        self._host.pool.forget_all()

    def _nearest(self, content: Content) -> list[Match]:
        matches = self._pool.branches.nearest(content) + self._host.pool.branches.nearest(content)
        return sorted(matches, key=lambda match: -match.length)

    def _scores_of(self, key: bytes, top_k: int) -> TokenScores | None:
        return self._pool.scores_of(key, top_k) or self._host.pool.scores_of(key, top_k)

    def _resumable(self, group: int, tokens: Tokens, limit: int, rerun_from: int) -> int:
        keys = tokens.keys()
        suffix = self._suffixes[group]

        def is_cached(index: int) -> bool:
            key = keys[index] + suffix
            return self._pool.is_cached(key) or self._host.pool.is_cached(key)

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
            ancestors: Iterable[bytes] = ()
            if group == 0 and self._has_only_windows:
                ancestors = (keys[earlier] for earlier in reversed(range(index)))
            self._pool.publish(keys[index] + self._suffixes[group], table[index], ancestors)
            if group == 0:
                self._describe(keys[index], allocation.tokens.content(index), index, scores)

    def _describe(
        self, key: bytes, content: Content, index: int, scores: PromptScores | None
    ) -> None:
        """What is kept with a block of group 0: its tokens, to find it by, and their scores."""
        self._pool.branches.add(key, content)
        own_scores = None if scores is None else scores.of_block(index)
        if own_scores is not None:
            self._pool.keep_scores(key, own_scores)
