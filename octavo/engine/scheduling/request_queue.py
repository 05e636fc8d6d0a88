"""Who waits and who runs: the queue, and the rows of the device."""

from collections import OrderedDict
from itertools import islice

from octavo.engine.cache.manager import CacheManager
from octavo.engine.scheduling.sequence import NO_ROW, Sequence

_LOOK_AHEAD = 1024


class RequestQueue:
    """A sequence that runs has a row, and holds blocks in the ledger. No other holds any."""

    def __init__(self, ledger: CacheManager, num_rows: int) -> None:
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}  # oldest first
        self.num_preemptions = 0
        self._ledger = ledger
        self._free_rows = list(reversed(range(num_rows)))
        self._promised: dict[Sequence, int] = {}  # rows for the forks that it will soon make

    def next_in_line(self) -> Sequence | None:
        """Plain sequences may pass one that lacks an adapter slot, since they never hold one."""
        first = next(iter(self.waiting), None)
        if first is None or self._ledger.has_slot_for(first):
            return first
        return next((s for s in islice(self.waiting, _LOOK_AHEAD) if not s.request.adapter), None)

    def admit(self, sequence: Sequence, encoder_budget: float) -> int | None:
        """Returns the number of tokens to encode, or None if the sequence must go on waiting."""
        spare_rows = len(self._free_rows) - sum(self._promised.values())
        # A preempted sequence is set up from its tokens, so they must all have arrived.
        if sequence.num_spans_in_flight or (self.running and spare_rows <= sequence.num_forks_due):
            return None
        if (to_encode := self._ledger.admit(sequence, encoder_budget)) is not None:
            del self.waiting[sequence]
            self._seat(sequence)
            if sequence.num_forks_due:
                self._promised[sequence] = sequence.num_forks_due
        return to_encode

    def fork(self, parent: Sequence) -> Sequence:
        """A twin that shares the parent's blocks, or else is next to compute them again."""
        self._promised.pop(parent, None)
        child = parent.twin()
        if parent.row != NO_ROW and self._free_rows and self._ledger.fork(parent, child):
            self._seat(child)
        else:
            self.wait_in_front(child)
        return child

    def preempt_youngest(self) -> Sequence:
        youngest = next(reversed(self.running))
        self.leave(youngest)
        if not youngest.awaits_siblings:
            self.wait_in_front(youngest)
        self.num_preemptions += 1
        return youngest

    def wait_in_front(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def leave(self, sequence: Sequence) -> None:
        # Safe with its spans still in flight: whoever gets the row or a block runs after them.
        self.waiting.pop(sequence, None)
        if sequence.row != NO_ROW:
            del self.running[sequence]
            self._promised.pop(sequence, None)
            self._free_rows.append(sequence.row)
            sequence.row = NO_ROW
            self._ledger.release(sequence)

    def _seat(self, sequence: Sequence) -> None:
        self.running[sequence] = None
        sequence.row, sequence.is_set_up = self._free_rows.pop(), False
