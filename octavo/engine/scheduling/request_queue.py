"""Who waits and who runs."""

from collections import Counter
from collections.abc import Reversible
from itertools import islice
from operator import attrgetter

from octavo.engine.cache.allocation import Allocation
from octavo.engine.cache.manager import CacheManager, Hit
from octavo.engine.scheduling.policy import Flow, WaitingQueue, may_preempt, next_victim
from octavo.engine.scheduling.sequence import Sequence

_LOOK_AHEAD = 1024
_MAX_BLOCKED = 128

_priority = attrgetter("request.priority")


class RequestQueue:
    """A sequence has an allocation, with one of the device's rows, exactly while it is running."""

    def __init__(self, cache: CacheManager, num_rows: int) -> None:
        self.waiting = WaitingQueue()
        self.running: dict[Sequence, None] = {}  # by priority, and oldest first
        self.num_preemptions = 0
        self.is_full = False  # the latest step had no row or block for one that waits
        self.deferred: list[Sequence] = []  # out of line until the step is planned
        self._cache = cache
        self._rows: Counter[Flow] = Counter()  # that each one holds
        self._free_rows = list(reversed(range(num_rows)))
        self._reserved_rows: dict[Sequence, int] = {}  # for the forks that it will soon make

    def next_waiting(self) -> Sequence | None:
        """If the first request waits for a LoRA slot, admit the next one that has no adapter."""
        first = self.waiting.first()
        if first is None or self._cache.lora_slots.has_room_for(first.request.adapter):
            return first
        for sequence in islice(self.waiting, _LOOK_AHEAD):
            if sequence.request.adapter is None:
                return sequence
        return None

    def blocked_requests(self) -> list[str]:
        """The last of those that have never run, if it is a row or blocks that they wait for."""
        if not self.is_full:
            return []
        fresh = (each for each in self.waiting if each.num_cached_tokens is None)
        return list(dict.fromkeys(each.request.request_id for each in fresh))[-_MAX_BLOCKED:]

    def charge_step(self) -> None:
        self.waiting.charge_step(self._rows)

    def has_rivals(self, sequence: Sequence) -> bool:
        """Whether anything runs that has another priority or caller."""
        return self._rows[Flow.of(sequence)] < len(self.running)

    def count_uncached(self, sequence: Sequence) -> int:
        """The most tokens that it would compute if it were admitted now."""
        return sequence.tokens.encoder_length + sequence.length - self._find(sequence).start

    def admit(self, sequence: Sequence, encoder_budget: float) -> Allocation | None:
        """None if the sequence must go on waiting. If only for a step, it is `deferred`."""
        spare_rows = len(self._free_rows) - sum(self._reserved_rows.values()) - len(self.deferred)
        if self.running and spare_rows <= sequence.num_forks_due:
            return None
        allocation = self._allocate(sequence, encoder_budget)
        if allocation is not None:
            self._start(sequence, allocation)
            self.waiting.discard(sequence, allocation.num_to_encode + sequence.num_uncomputed)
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

    def next_victim(self, candidates: Reversible[Sequence]) -> Sequence:
        return next_victim(candidates, self._rows)

    def victim_for(self, waiting: Sequence, candidates: Reversible[Sequence]) -> Sequence | None:
        """The one that would have to make room for it, if any must."""
        if not candidates:
            return None
        victim = self.next_victim(candidates)
        return victim if may_preempt(waiting, victim, self._rows) else None

    def preempt_youngest(self) -> None:
        self.preempt(next(reversed(self.running)))

    def preempt(self, sequence: Sequence) -> None:
        self.keep_state(sequence)
        self.remove(sequence)
        if not sequence.awaits_siblings:  # or else it queues when its search gives it a token
            self.wait_in_front(sequence)
        self.num_preemptions += 1

    def keep_state(self, sequence: Sequence) -> None:
        """Of one that is cut short. Without its recurrent state, its cached blocks are useless."""
        if self._cache.states is not None and sequence.allocation is not None:
            self._cache.keep(sequence.allocation)

    def wait_in_front(self, sequence: Sequence) -> None:
        self.waiting.add(sequence, in_front=True)

    def remove(self, sequence: Sequence) -> None:
        # Safe with its spans still in flight: whoever gets the row or a block runs after them.
        self.waiting.discard(sequence)
        if sequence.allocation is not None:
            del self.running[sequence]
            flow = Flow.of(sequence)
            self._rows[flow] -= 1
            if not self._rows[flow]:
                del self._rows[flow]
            self._reserved_rows.pop(sequence, None)
            self._free_rows.append(sequence.allocation.row)
            self._cache.free(sequence.allocation)
            sequence.allocation = None

    def _find(self, sequence: Sequence) -> Hit:
        # The last token always runs, since its logits are needed; if cached, with its write off.
        rerun_from = sequence.length - 1
        if sequence.scoring is not None:
            sequence.scoring.look_up(self._cache.prefixes, sequence.tokens)
            rerun_from = min(rerun_from, sequence.scoring.rerun_from)
        return self._cache.find(sequence.tokens, rerun_from)

    def _allocate(self, sequence: Sequence, encoder_budget: float) -> Allocation | None:
        tokens = sequence.tokens
        hit = self._find(sequence)
        if not self._cache.is_ready(hit):
            self.waiting.discard(sequence)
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

        num_reusable = sequence.length - 1
        if sequence.scoring is not None:
            num_reusable = min(num_reusable, sequence.scoring.num_reusable)
            sequence.scoring.begin()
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
        self._rows[Flow.of(sequence)] += 1
        sequence.allocation = allocation
        last = next(reversed(self.running), sequence)
        self.running[sequence] = None
        if last.request.priority > sequence.request.priority:
            self.running = dict.fromkeys(sorted(self.running, key=_priority))
