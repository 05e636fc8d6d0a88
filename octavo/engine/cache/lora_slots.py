"""Which LoRA adapter is in which of the device's few slots."""

from collections import Counter, OrderedDict

from octavo.engine.adapters import Adapter
from octavo.engine.step import NO_ADAPTER


class LoraSlots:
    """An adapter that nobody uses stays in its slot until another needs it."""

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._slots: OrderedDict[str, int] = OrderedDict()  # by digest, least recently used first
        self._holders = Counter[int]()  # only of slots that are in use
        self._loads: dict[int, Adapter] = {}

    def has_room_for(self, adapter: Adapter | None) -> bool:
        if adapter is None or adapter.digest in self._slots:
            return True
        return len(self._holders) < self._num_slots

    def acquire(self, adapter: Adapter | None) -> int:
        if adapter is None:
            return NO_ADAPTER
        slot = self._slots.pop(adapter.digest, None)
        if slot is None:
            slot = self._vacate_slot()
            self._loads[slot] = adapter
        self._slots[adapter.digest] = slot
        self._holders[slot] += 1
        return slot

    def release(self, slot: int) -> None:
        if slot == NO_ADAPTER:
            return
        self._holders[slot] -= 1
        if self._holders[slot] == 0:
            del self._holders[slot]

    def clear(self) -> None:
        """The device has lost what was in its slots. None may be in use."""
        assert not self._holders
        self._slots.clear()
        self._loads.clear()

    def take_loads(self) -> dict[int, Adapter]:
        """By slot. The next step must begin with them."""
        loads = self._loads
        self._loads = {}
        return loads

    def _vacate_slot(self) -> int:
        if len(self._slots) < self._num_slots:
            return len(self._slots)
        idle = next(digest for digest, slot in self._slots.items() if slot not in self._holders)
        return self._slots.pop(idle)
