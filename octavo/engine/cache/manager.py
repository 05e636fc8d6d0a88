"""Admits, grows, forks and frees allocations, in all cache groups or in none."""

import math
from dataclasses import replace
from itertools import chain, zip_longest
from typing import NamedTuple

from octavo.engine.adapters import Adapter
from octavo.engine.cache.allocation import Allocation
from octavo.engine.cache.copies import Copies
from octavo.engine.cache.host import HostTier
from octavo.engine.cache.lora_slots import LoraSlots
from octavo.engine.cache.policies import policy_for
from octavo.engine.cache.pool import BlockPool
from octavo.engine.cache.prefix_cache import PartialHit, PrefixCache
from octavo.engine.cache.states import Resumption, States
from octavo.engine.cache.tokens import Tokens
from octavo.engine.cache_groups import pool_size
from octavo.engine.limits import Limits
from octavo.engine.step import NULL_BLOCK, NULL_STATE, TableUpdate


class Hit(NamedTuple):
    """What the cache has of some tokens. It holds only until the cache changes."""

    num_blocks: int
    partial: PartialHit  # the block after those
    start: int  # the first position to run
    branch_point: int  # where it would start, if only KV counted
    resumption: Resumption


class CacheManager:
    """A block may be freed with spans still in flight: whoever gets it next runs after them."""

    def __init__(
        self, limits: Limits, *, token_budget: int, prefix_caching: bool, max_loras: int
    ) -> None:
        groups = limits.cache_groups
        self.block_size = limits.block_size
        self._num_kv_blocks = limits.num_kv_blocks
        self._policies = [policy_for(group, self.block_size, token_budget) for group in groups]
        self._copies = Copies()
        self.pool = BlockPool(pool_size(groups, limits.num_kv_blocks))
        self.host = HostTier(self.pool, limits.num_host_blocks)
        self.prefixes = PrefixCache(self.pool, self.host, self._policies, limits, prefix_caching)
        self.states = States(limits) if limits.num_states else None
        self.lora_slots = LoraSlots(max_loras)

    @property
    def num_used_blocks(self) -> int:
        """Out of `num_kv_blocks`, rounded up; or the same share of states, if that is larger."""
        pools = [self.pool] if self.states is None else [self.pool, self.states.pool]
        return max(
            math.ceil((pool.num_blocks - pool.num_free) * self._num_kv_blocks / pool.num_blocks)
            for pool in pools
        )

    def find(self, tokens: Tokens, rerun_from: int) -> Hit:
        """Positions from `rerun_from` run even if they are cached, for the sake of their logits."""
        num_blocks = self.prefixes.longest_hit(tokens, rerun_from)
        length = num_blocks * self.block_size
        most_copied = min(rerun_from - length, self._copies.room)
        partial = self.prefixes.partial_hit(tokens, num_blocks, most_copied)
        start = min(length + partial.length, rerun_from)
        if self.states is None:
            return Hit(num_blocks, partial, start, start, Resumption())

        resumption = self.states.latest(tokens, start)
        if resumption.position < start:  # again, since a window then needs earlier blocks
            return self.find(tokens, resumption.position)._replace(branch_point=start)
        return Hit(num_blocks, partial, start, start, resumption)

    def is_ready(self, hit: Hit) -> bool:
        """If not, it will be in the next step."""
        return self.states is None or self.states.is_ready(hit.resumption)

    def admit(
        self,
        tokens: Tokens,
        hit: Hit,
        *,
        row: int,
        adapter: Adapter | None,
        length: int,
        encoder_budget: float,
    ) -> Allocation | None:
        """Blocks to run `length` positions, cached where possible; None if there is no room."""
        num_blocks, partial, start, _, _ = hit
        num_shared = num_blocks * self.block_size

        tables = []
        num_missing = []
        to_load: dict[tuple[int, int], bytes] = {}  # keys, by group and index
        num_to_encode = 0
        for group, policy in enumerate(self._policies):
            reserved = policy.reserved(tokens, start, length)
            filled = range(reserved.start, policy.num_filled(tokens, num_shared))
            cached, on_host = self.prefixes.acquire(group, tokens, filled)
            if len(cached) < len(filled):  # within a hit, only an encoder's can be missing
                num_to_encode = tokens.encoder_length
            tables.append([NULL_BLOCK] * reserved.start + cached)
            num_missing.append(len(reserved) - len(cached))
            to_load |= {(group, index): key for index, key in on_host.items()}
        has_room = sum(num_missing) + len(to_load) <= self.pool.num_free
        state = None
        if has_room and num_to_encode <= encoder_budget:
            state = NULL_STATE if self.states is None else self.states.acquire(hit.resumption)
        if state is None:
            self._release_tables(tokens, tables)
            return None

        self.host.hold([*to_load.values(), *partial.on_host.values()])
        for (group, index), key in to_load.items():
            tables[group][index] = self.host.load(key)
        for table, count in zip(tables, num_missing, strict=True):
            table += self.pool.allocate(count)
        self._copy_partial(hit, tables)
        allocation = Allocation(
            tokens,
            row,
            self.lora_slots.acquire(adapter),
            tables,
            self.prefixes.epoch,
            num_computed=start,
            write_from=num_shared + partial.length,
            num_published=start // self.block_size,
            num_to_encode=num_to_encode,
            state=state,
            last_snapshot=start,
            branch_point=hit.branch_point,
        )
        if num_to_encode:
            self.prefixes.publish_encoder_blocks(allocation)
        return allocation

    def can_grow(self, allocation: Allocation, end: int) -> bool:
        """Whether it can compute up to `end` without anybody being preempted."""
        num_missing = 0
        for policy, table in zip(self._policies, allocation.tables, strict=True):
            needed = policy.needed(allocation.tokens, allocation.num_computed, end)
            if needed.stop > len(table):
                num_missing += needed.stop - len(table)
            if needed.start:
                passed = _held_before(table, needed.start)
                num_missing -= sum(self.pool.has_one_holder(table[index]) for index in passed)
        has_state = self.states is None or self.states.can_advance(allocation)
        return has_state and num_missing <= self.pool.num_free

    def grow(self, allocation: Allocation, end: int) -> list[TableUpdate]:
        """Count positions up to `end` as computed: free the blocks left behind, and add new ones.

        Only the span's start decides what is freed, so rejecting a draft needs nothing back.
        """
        row = allocation.row
        updates = []
        missing = []
        for group, table in enumerate(allocation.tables):
            needed = self._policies[group].needed(allocation.tokens, allocation.num_computed, end)
            if needed.start:
                for index in _held_before(table, needed.start):
                    self.pool.release([table[index]])
                    table[index] = NULL_BLOCK
                    updates.append((group, row, index, NULL_BLOCK))
            if needed.stop > len(table):
                missing.append((group, needed.stop - len(table)))
        # Only now, because `can_grow` counts on what every group frees.
        for group, count in missing:
            table = allocation.tables[group]
            for block in self.pool.allocate(count):
                updates.append((group, row, len(table), block))
                table.append(block)
        if self.states is not None:
            self.states.advance(allocation)
        self._note_writes(allocation, end)
        allocation.num_computed = end
        return updates

    def fork(
        self, parent: Allocation, tokens: Tokens, *, row: int, adapter: Adapter | None
    ) -> Allocation | None:
        """Share the parent's filled blocks, and copy those that both will write to."""
        position = parent.num_computed
        tables = []
        partial = []
        for group, policy in enumerate(self._policies):
            num_filled = policy.num_filled(tokens, position)
            num_begun = policy.needed(tokens, position, position).stop
            tables.append(parent.tables[group][:num_filled])
            partial += [(group, block) for block in parent.tables[group][num_filled:num_begun]]
        if len(partial) > self.pool.num_free:
            return None

        self.pool.share(block for block in chain(*tables) if block != NULL_BLOCK)
        for group, source in partial:
            [target] = self.pool.allocate(1)
            tables[group].append(target)
            self._copies.copy_whole(source, target)
        if self.states is not None:
            self.states.pool.share([parent.state])
        adapter_slot = self.lora_slots.acquire(adapter)
        return replace(
            parent,
            tokens=tokens,
            row=row,
            adapter_slot=adapter_slot,
            tables=tables,
            num_to_encode=0,
            is_set_up=False,
        )

    def keep(self, allocation: Allocation) -> None:
        """Before it is freed: publish all that it has computed, for whoever goes on from there."""
        self.prefixes.publish(allocation)
        self.prefixes.publish_partial(allocation)
        position = allocation.num_computed - allocation.num_drafted
        is_known = position <= len(allocation.tokens.ids)
        if self.states is not None and is_known and self.prefixes.accepts(allocation):
            self.states.snapshot(allocation, position)

    def reset(self) -> None:
        """Forget all prefixes."""
        self.prefixes.reset()
        if self.states is not None:
            self.states.reset()

    def free(self, allocation: Allocation) -> None:
        if self.states is not None:
            self.states.pool.release([allocation.state])
        self._release_tables(allocation.tokens, allocation.tables)
        self.lora_slots.release(allocation.adapter_slot)

    def take_copies(self) -> Copies:
        """The next step must make them."""
        copies = self._copies
        self._copies = Copies()
        return copies

    def _copy_partial(self, hit: Hit, tables: list[list[int]]) -> None:
        partial = hit.partial
        start = hit.num_blocks * self.block_size
        targets = {group: tables[group][hit.num_blocks] for group in partial.blocks}
        self._copies.copy(partial.blocks, targets, range(start, start + partial.length))
        for group, key in partial.on_host.items():
            self.host.load_into(tables[group][hit.num_blocks], key)

    def _note_writes(self, allocation: Allocation, end: int) -> None:
        tokens = allocation.tokens
        written = range(max(allocation.num_computed, allocation.write_from), end)
        for policy, table in zip(self._policies, allocation.tables, strict=True):
            first = policy.num_filled(tokens, written.start)
            for block in table[first : policy.needed(tokens, end, end).stop]:
                self._copies.note_write(block, allocation.row, written)

    def _release_tables(self, tokens: Tokens, tables: list[list[int]]) -> None:
        """The pool evicts the last first, so release by position: a hit needs every group.

        An encoder's blocks are evicted after all of those, since losing one loses them all.
        """
        encoder_blocks = []
        decoder_tables = []
        for policy, table in zip(self._policies, tables, strict=True):
            num_encoded = policy.num_filled(tokens, position=0)  # none in a decoder's group
            encoder_blocks += table[:num_encoded]
            decoder_tables.append(table[num_encoded:])
        by_position = chain.from_iterable(zip_longest(*decoder_tables, fillvalue=NULL_BLOCK))
        blocks = chain(encoder_blocks, by_position)
        self.pool.release([block for block in blocks if block != NULL_BLOCK])


def _held_before(table: list[int], end: int) -> range:
    """The indices below `end` that still have a block. Those that were freed come before them."""
    start = end
    while start > 0 and table[start - 1] != NULL_BLOCK:
        start -= 1
    return range(start, end)
