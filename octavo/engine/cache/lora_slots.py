"""The device's few adapter slots, lent to the sequences that run."""

from collections import Counter, OrderedDict

from octavo.engine.adapters import Adapter
from octavo.engine.step import NO_ADAPTER


class LoraSlots:
    """An adapter that nobody uses stays in its slot until another needs it."""

    def __init__(self, num_slots: int) -> None:
        self.loads: dict[int, Adapter] = {}  # by slot, for the next plan to take
        self._num_slots = num_slots
        self._slots: OrderedDict[str, int] = OrderedDict()  # by digest, least recently used first
        self._holders = Counter[int]()

    def has_room_for(self, adapter: Adapter | None) -> bool:
        return (
            adapter is None or adapter.digest in self._slots or len(self._holders) < self._num_slots
        )

    def acquire(self, adapter: Adapter | None) -> int:
        if adapter is None:
            return NO_ADAPTER
        if (slot := self._slots.pop(adapter.digest, None)) is None:
            if (slot := len(self._slots)) == self._num_slots:
                idle = next(key for key, held in self._slots.items() if held not in self._holders)
                slot = self._slots.pop(idle)
            self.loads[slot] = adapter
        self._slots[adapter.digest] = slot
        self._holders[slot] += 1
        return slot

    def release(self, slot: int) -> None:
        if slot != NO_ADAPTER:
            self._holders -= Counter([slot])  # which drops a count of zero
