"""Which blocks and adapter slot each sequence holds, and how much of its work they save."""

import numpy as np

from octavo.engine.adapters import Adapter
from octavo.engine.cache.keys import encoder_keys, extend_keys
from octavo.engine.cache.lora_slots import LoraSlots
from octavo.engine.cache.pool import BlockPool
from octavo.engine.cache.prompt_scores import PromptScores
from octavo.engine.limits import Limits
from octavo.engine.scheduling.sequence import Sequence


class CacheManager:
    """Blocks are published as soon as their work is planned, not when it is done.

    Requests that arrive together then compute a shared prefix once. This is sound because steps run
    in order, and every layer stores all of a step's KV before it attends.
    """

    def __init__(self, limits: Limits, prefix_caching: bool, num_adapter_slots: int) -> None:
        self._leases = LoraSlots(num_adapter_slots)
        self._copies: dict[int, int] = {}
        self.pool = BlockPool(limits.num_kv_blocks)
        self._limits = limits
        self._block_size = limits.block_size
        self._prefix_caching = prefix_caching

    def has_slot_for(self, sequence: Sequence) -> bool:
        return self._leases.has_room_for(sequence.request.adapter)

    def admit(self, sequence: Sequence, encoder_budget: float) -> int | None:
        """Give a sequence blocks for all its known tokens, cached ones where possible.

        Returns the number of tokens to encode, or None if the blocks or the budget fall short.
        """
        encoder_length = len(sequence.request.encoder_token_ids)
        keys = encoder_keys(sequence.root_key, self._limits.blocks_for(encoder_length))
        encoder_hits = self.pool.acquire_prefix(keys)
        if len(encoder_hits) < len(keys):  # an encoder runs whole or not at all
            self.pool.release(encoder_hits)
            encoder_hits = []
        to_encode = 0 if encoder_hits else encoder_length

        extend_keys(sequence.keys, sequence.root_key, sequence.token_ids, self._block_size)
        hits = self.pool.acquire_prefix(sequence.keys)
        missing = self._limits.blocks_for(sequence.length) - len(hits)
        if (
            to_encode > encoder_budget
            or missing + len(keys) - len(encoder_hits) > self.pool.num_free
        ):
            self.pool.release(encoder_hits + hits)
            return None

        sequence.adapter_slot = self._leases.acquire(sequence.request.adapter)
        sequence.blocks = hits + self.pool.allocate(missing)
        sequence.encoder_blocks = encoder_hits or self.pool.allocate(len(keys))
        if self._prefix_caching:
            for key, block in zip(keys, sequence.encoder_blocks, strict=True):
                self.pool.publish(key, block)
        num_reused = self._skip_cached_work(sequence, len(hits))
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = (
                encoder_length - to_encode if encoder_length else num_reused
            )
        return to_encode

    def fork(self, parent: Sequence, child: Sequence) -> bool:
        """Share the parent's full blocks, and copy the one that both will write to."""
        num_full, num_partial = divmod(parent.num_computed, self._block_size)
        if num_partial and not self.pool.num_free:
            return False
        child.blocks, child.encoder_blocks = parent.blocks[:num_full], parent.encoder_blocks
        self.pool.share(child.encoder_blocks + child.blocks)
        if num_partial:
            child.blocks += self.pool.allocate(1)
            self._copies[child.blocks[-1]] = parent.blocks[num_full]
        child.adapter_slot = self._leases.acquire(child.request.adapter)
        child.num_computed = parent.num_computed
        return True

    def capacity(self, sequence: Sequence) -> int:
        return len(sequence.blocks) * self._block_size

    def spare_slots(self, sequence: Sequence) -> int:
        """How many more tokens it could compute without anybody being preempted."""
        free_slots = self.pool.num_free * self._block_size
        return self.capacity(sequence) + free_slots - sequence.num_computed

    def grow(self, sequence: Sequence) -> list[tuple[int, int]]:
        """Add the blocks that its planned tokens lack, and return each with its index."""
        held = len(sequence.blocks)
        if held * self._block_size >= sequence.num_computed:
            return []
        sequence.blocks += self.pool.allocate(self._limits.blocks_for(sequence.num_computed) - held)
        return list(enumerate(sequence.blocks[held:], held))

    def take_transfers(self) -> tuple[dict[int, int], dict[int, Adapter]]:
        """The blocks to copy and the adapters to load before the next step."""
        transfers = self._copies, self._leases.loads
        self._copies, self._leases.loads = {}, {}
        return transfers

    def publish(self, sequence: Sequence) -> None:
        """Publish the blocks that are full of known tokens whose KV is planned."""
        num_full = min(sequence.num_computed, len(sequence.token_ids)) // self._block_size
        if num_full <= sequence.num_published or not self._prefix_caching:
            return
        extend_keys(sequence.keys, sequence.root_key, sequence.token_ids, self._block_size)
        scores = sequence.prompt_scores
        for index in range(sequence.num_published, num_full):
            block_scores = None if scores is None else scores.of_block(index)
            self.pool.publish(sequence.keys[index], sequence.blocks[index], block_scores)
        sequence.num_published = num_full

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.encoder_blocks + sequence.blocks)
        self._leases.release(sequence.adapter_slot)
        sequence.blocks, sequence.encoder_blocks, sequence.num_computed = [], [], 0
        sequence.coasts_until = 0

    def _skip_cached_work(self, sequence: Sequence, num_hits: int) -> int:
        """Set where the sequence starts, and return how many of its tokens were reused."""
        num_reused = sequence.write_from = num_hits * self._block_size
        # The last token always runs, since its logits are needed; if cached, with its write off.
        last = sequence.length - 1
        start = min(num_reused, last)
        sequence.num_published = num_hits
        if sequence.owes_prompt and sequence.request.params.prompt_logprobs is not None:
            scores = sequence.prompt_scores = self._cached_scores(sequence, num_hits)
            num_reused = min(num_reused, scores.first_missing)
            sequence.num_published = num_reused // self._block_size
            # The first unscored token gets its score from the position before it.
            start = min(start, max(scores.first_missing - 1, 0))
        if sequence.owes_prompt and sequence.request.params.return_prompt_logits:
            size = (sequence.prompt_length, self._limits.vocab_size)
            sequence.prompt_logits = np.empty(size, np.float32)
            start = num_reused = 0  # logits are too large to cache
        sequence.num_computed = start
        return min(num_reused, last)

    def _cached_scores(self, sequence: Sequence, num_hits: int) -> PromptScores:
        top_k = sequence.request.params.prompt_logprobs or 0
        first_block = sequence.request.first_scored // self._block_size
        cached = self.pool.prefix_scores(sequence.keys[first_block:num_hits], top_k)
        return PromptScores(first_block, cached, sequence.prompt_length, top_k, self._block_size)
