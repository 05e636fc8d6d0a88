"""Who waits and who runs."""

from collections import OrderedDict
from itertools import islice

from octavo.engine.cache.allocation import Allocation
from octavo.engine.cache.manager import CacheManager
from octavo.engine.scheduling.sequence import Sequence

_LOOK_AHEAD = 1024


class RequestQueue:
    """A sequence has an allocation, with one of the device's rows, exactly while it is running."""

    def __init__(self, cache: CacheManager, num_rows: int) -> None:
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}  # oldest first
        self.num_preemptions = 0
        self.deferred: list[Sequence] = []  # out of line until the step is planned
        self._cache = cache
        self._free_rows = list(reversed(range(num_rows)))
        self._reserved_rows: dict[Sequence, int] = {}  # for the forks that it will soon make

    def next_waiting(self) -> Sequence | None:
        """If the first request waits for a LoRA slot, admit the next one that has no adapter."""
        first = next(iter(self.waiting), None)
        if first is None or self._cache.lora_slots.has_room_for(first.request.adapter):
            return first
        for sequence in islice(self.waiting, _LOOK_AHEAD):
            if sequence.request.adapter is None:
                return sequence
        return None

    def admit(self, sequence: Sequence, encoder_budget: float) -> Allocation | None:
        """None if the sequence must go on waiting. If only for a step, it is `deferred`."""
        # A preempted sequence is set up from its tokens, so they must all have arrived.
        if sequence.in_flight.num_spans:
            return None
        spare_rows = len(self._free_rows) - sum(self._reserved_rows.values()) - len(self.deferred)
        if self.running and spare_rows <= sequence.num_forks_due:
            return None
        allocation = self._allocate(sequence, encoder_budget)
        if allocation is not None:
            del self.waiting[sequence]
            self._start(sequence, allocation)
            if sequence.num_forks_due:
                self._reserved_rows[sequence] = sequence.num_forks_due
        return allocation

    def recall_deferred(self) -> None:
        while self.deferred:
            self.wait_in_front(self.deferred.pop())

    def fork(self, parent: Sequence) -> Sequence:
        """A clone that shares the parent's blocks. If there is no room, it waits first in line."""
        self._reserved_rows.pop(parent, None)
        child = parent.clone()
        allocation = None
        if parent.allocation is not None and self._free_rows:
            allocation = self._cache.fork(
                parent.allocation,
                child.tokens,
                row=self._free_rows[-1],
                adapter=child.request.adapter,
            )
        if allocation is None:
            self.wait_in_front(child)
        else:
            self._start(child, allocation)
        return child

    def preempt_youngest(self) -> Sequence:
        youngest = next(reversed(self.running))
        self.keep_state(youngest)
        self.remove(youngest)
        if not youngest.awaits_siblings:  # or else it queues when its search gives it a token
            self.wait_in_front(youngest)
        self.num_preemptions += 1
        return youngest

    def keep_state(self, sequence: Sequence) -> None:
        """Of one that is cut short. Without its recurrent state, its cached blocks are useless."""
        if self._cache.states is not None and sequence.allocation is not None:
            self._cache.keep(sequence.allocation)

    def wait_in_front(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def remove(self, sequence: Sequence) -> None:
        # Safe with its spans still in flight: whoever gets the row or a block runs after them.
        self.waiting.pop(sequence, None)
        if sequence.allocation is not None:
            del self.running[sequence]
            self._reserved_rows.pop(sequence, None)
            self._free_rows.append(sequence.allocation.row)
            self._cache.free(sequence.allocation)
            sequence.allocation = None

    def _allocate(self, sequence: Sequence, encoder_budget: float) -> Allocation | None:
        tokens = sequence.tokens
        scoring = sequence.scoring
        # The last token always runs, since its logits are needed; if cached, with its write off.
        num_reusable = rerun_from = sequence.length - 1
        if scoring is not None:
            scoring.look_up(self._cache.prefixes, tokens)
            num_reusable = min(num_reusable, scoring.num_reusable)
            rerun_from = min(rerun_from, scoring.rerun_from)
        hit = self._cache.find(tokens, rerun_from)
        if not self._cache.is_ready(hit):
            del self.waiting[sequence]
            self.deferred.append(sequence)
            return None
        allocation = self._cache.admit(
            tokens,
            hit,
            row=self._free_rows[-1],
            adapter=sequence.request.adapter,
            length=sequence.length,
            encoder_budget=encoder_budget,
        )
        if allocation is None:
            return None

        if scoring is not None:
            scoring.begin()
        if sequence.num_cached_tokens is None:
            if tokens.encoder_length:  # that is what users call the prompt
                sequence.num_cached_tokens = tokens.encoder_length - allocation.num_to_encode
            elif self._cache.states is not None:  # cached KV beyond a snapshot saves nothing
                sequence.num_cached_tokens = hit.start
            else:
                sequence.num_cached_tokens = min(allocation.write_from, num_reusable)
        return allocation

    def _start(self, sequence: Sequence, allocation: Allocation) -> None:
        self._free_rows.pop()  # the row that the allocation was given
        self.running[sequence] = None
        sequence.allocation = allocation
