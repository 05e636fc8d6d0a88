"""The states of recurrent layers: one for each running sequence, and snapshots of prefixes.

A state is as large as dozens of KV blocks, so states have a pool of their own. Like a full block,
one that is shared or published never changes: its holder reads it, and writes the next state to a
new slot. So neither a fork, nor a cache hit, nor keeping a sequence's last state copies anything.
"""

from typing import NamedTuple

from octavo.engine.cache.allocation import Allocation
from octavo.engine.cache.host import HostTier
from octavo.engine.cache.pool import BlockPool
from octavo.engine.cache.tokens import Tokens
from octavo.engine.limits import Limits
from octavo.engine.step import NULL_STATE, Snapshot

_FOR_SNAPSHOTS = 0.25  # of the pool, which admissions leave alone


class Resumption(NamedTuple):
    position: int = 0
    key: bytes | None = None  # of the snapshot there


class States:
    """A snapshot may be at any position. Its key is that of a block that ended there."""

    def __init__(self, limits: Limits) -> None:
        self.pool = BlockPool(limits.num_states)
        self.host = HostTier(self.pool, limits.num_host_states)
        self._block_size = limits.block_size
        # Of the step that is being planned. Its spans run in any order.
        self._snapshots: list[Snapshot] = []
        self._written: set[int] = set()
        self._borrowed: list[int] = []  # in use until the step ends, though no sequence has them

    def latest(self, tokens: Tokens, limit: int) -> Resumption:
        """The last snapshot of `tokens` up to the position `limit`, in either tier."""
        for start in reversed(range(0, limit, self._block_size)):
            end = min(start + self._block_size, limit)
            content = tokens.content(start // self._block_size, end)
            tiers = (self.pool, self.host.pool)
            matches = [tier.branches.longest_beginning(content) for tier in tiers]
            match = max(filter(None, matches), default=None)
            if match is not None:
                return Resumption(start + match.length, match.key)
        return Resumption()

    def is_ready(self, resumption: Resumption) -> bool:
        """Unlike KV, a state cannot be read in the step that writes it."""
        key = resumption.key
        if key is None or not self.pool.is_cached(key):  # one on the host is loaded before the step
            return True
        return self.pool.block_of(key) not in self._written

    def acquire(self, resumption: Resumption) -> int | None:
        """The state to begin from, or None if there is no room for one more sequence."""
        keys = [resumption.key] if resumption.key else []
        held = self.pool.acquire_prefix(keys)
        to_load = [] if held else keys
        if self.pool.num_free - len(to_load) <= int(self.pool.num_blocks * _FOR_SNAPSHOTS):
            self.pool.release(held)
            return None
        self.host.hold(to_load)
        held += map(self.host.load, to_load)
        return held[0] if held else NULL_STATE

    def can_advance(self, allocation: Allocation) -> bool:
        return self.pool.num_free > 0 or self.pool.is_private(allocation.state)

    def advance(self, allocation: Allocation) -> None:
        """Give it a state that its next span may write to."""
        if not self.pool.is_private(allocation.state):
            if allocation.state != NULL_STATE:
                self._borrowed.append(allocation.state)
            [allocation.state] = self.pool.allocate(1)
        self._written.add(allocation.state)

    def snapshot(self, allocation: Allocation, position: int) -> None:
        """At its own state, or inside the span just planned if a slot is to spare."""
        content = allocation.tokens.content((position - 1) // self._block_size, position)
        key = content.key()
        if self.pool.is_cached(key):
            return
        slot = allocation.state
        if position < allocation.num_computed - allocation.num_drafted:
            if not self.pool.num_free:
                return
            [slot] = self.pool.allocate(1)
            self._borrowed.append(slot)
            self._written.add(slot)
            self._snapshots.append(Snapshot(allocation.row, position, slot))
        self.pool.publish(key, slot)
        self.pool.branches.add(key, content)
        allocation.last_snapshot = position

    def reset(self) -> None:
        self.pool.forget_all()
        self.host.pool.forget_all()

    def end_step(self) -> list[Snapshot]:
        """The step must store them."""
        snapshots = self._snapshots
        self.pool.release(self._borrowed)
        self._snapshots = []
        self._borrowed = []
        self._written.clear()
        return snapshots
