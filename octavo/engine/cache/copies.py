"""The KV that the next step copies, so that no sequence computes what another already has."""

from collections import defaultdict

from octavo.engine.step import SlotCopy

_MAX_SLOTS = 4096  # each takes memory on the device, as a token of the step does

_Write = tuple[int, range]  # a row, and the positions that it computes


class Copies:
    """A whole block is copied before the step. What the step itself computes is stored twice."""

    def __init__(self) -> None:
        self.blocks: dict[int, int] = {}  # target to source
        self.slots: list[SlotCopy] = []
        self._writes: defaultdict[int, list[_Write]] = defaultdict(list)  # by block

    @property
    def room(self) -> int:
        """About how many more positions this step may copy."""
        return _MAX_SLOTS - len(self.slots)

    def note_write(self, block: int, row: int, positions: range) -> None:
        """`positions` may go beyond the block."""
        self._writes[block].append((row, positions))

    def copy_whole(self, source: int, target: int) -> None:
        """Of a block that this step has yet to write to."""
        self.blocks[target] = source

    def copy(self, sources: dict[int, int], targets: dict[int, int], positions: range) -> None:
        """Each group's target gets these positions of its source, which may be a copy itself."""
        # All are read first: one group's source may just have been evicted for another's target.
        origins = {group: self.blocks.get(block, block) for group, block in sources.items()}
        writes = {group: list(self._writes[block]) for group, block in sources.items()}
        for group, target in targets.items():
            self.blocks[target] = origins[group]
            for row, own in writes[group]:
                common = range(max(own.start, positions.start), min(own.stop, positions.stop))
                self.note_write(target, row, common)
                self.slots += [SlotCopy(group, row, position, target) for position in common]
