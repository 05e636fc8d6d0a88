"""The order of admission and of preemption: by priority, and within one fairly among callers.

Fairness is a virtual token counter (Sheng et al., arXiv 2401.00588). A caller that has waiting
sequences is charged for what it runs, and the one with the lowest counter is admitted next.
"""

import heapq
from bisect import insort
from collections import Counter, OrderedDict
from collections.abc import Iterator, Reversible
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from octavo.engine.scheduling.sequence import Sequence

_GENERATED_TOKEN_COST = 2  # in prompt tokens
# Admission evens out the shares in time. Only a far larger one is worth computing KV again.
_PREEMPTING_RATIO = 2


class Flow(NamedTuple):
    """What has a share of the engine."""

    priority: int
    caller: str

    @staticmethod
    def of(sequence: Sequence) -> "Flow":
        return Flow(sequence.request.priority, sequence.request.caller)


@dataclass(slots=True)
class _Line:
    """One caller's waiting sequences. It exists only while it has some: idleness earns nothing."""

    counter: float
    sequences: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)


@dataclass(slots=True)
class _Level:
    """The lines of one priority."""

    lines: dict[str, _Line] = field(default_factory=dict)
    # Counter, turn and line. Counters only grow, so an entry is corrected when it reaches the top.
    heap: list[tuple[float, int, _Line]] = field(default_factory=list)
    clock: float = 0  # the counter that a new line begins with

    def first(self) -> _Line:
        while True:
            counter, turn, line = self.heap[0]
            if not line.sequences:
                heapq.heappop(self.heap)
            elif counter < line.counter:
                heapq.heapreplace(self.heap, (line.counter, turn, line))
            else:
                return line


class WaitingQueue:
    """Ordered by priority, then by the caller's counter, then by arrival."""

    def __init__(self) -> None:
        self._levels: dict[int, _Level] = {}
        self._priorities: list[int] = []  # of the levels, sorted
        self._turns = count(1)
        self._length = 0
        self.num_callers = 0

    def __len__(self) -> int:
        return self._length

    def __contains__(self, sequence: Sequence) -> bool:
        line = self._line(Flow.of(sequence))
        return line is not None and sequence in line.sequences

    def __iter__(self) -> Iterator[Sequence]:
        """By priority, and caller by caller."""
        for priority in self._priorities:
            for line in self._levels[priority].lines.values():
                yield from line.sequences

    def first(self) -> Sequence | None:
        if not self._length:
            return None
        level = self._levels[self._priorities[0]]
        return next(iter(level.first().sequences))

    def add(self, sequence: Sequence, in_front: bool = False) -> None:
        """`in_front` of its caller's others; if there are none, of its priority's."""
        flow = Flow.of(sequence)
        line = self._line(flow) or self._open_line(flow, in_front)
        self._length += sequence not in line.sequences
        line.sequences[sequence] = None
        line.sequences.move_to_end(sequence, last=not in_front)

    def discard(self, sequence: Sequence, num_admitted_tokens: int = 0) -> None:
        """If it is admitted, its caller is charged for the prompt tokens that it will compute."""
        flow = Flow.of(sequence)
        line = self._line(flow)
        if line is None or sequence not in line.sequences:
            return
        del line.sequences[sequence]
        self._length -= 1
        line.counter += num_admitted_tokens
        if not line.sequences:
            level = self._levels[flow.priority]
            # Or a steady stream of one-off callers would stay ahead of one that has been charged.
            level.clock += num_admitted_tokens / len(level.lines)
            self._close_line(flow)

    def charge_step(self, rows: Counter[Flow]) -> None:
        """For a token in every running row. The counters of worse priorities stand still."""
        if not self._length:
            return
        priority = self._priorities[0]
        level = self._levels[priority]
        # Before the charge, so that whoever comes next is ahead of those that have been served.
        level.clock = max(level.clock, level.first().counter)
        for flow, num_rows in rows.items():
            if flow.priority == priority and flow.caller in level.lines:
                level.lines[flow.caller].counter += _GENERATED_TOKEN_COST * num_rows

    def _line(self, flow: Flow) -> _Line | None:
        level = self._levels.get(flow.priority)
        return None if level is None else level.lines.get(flow.caller)

    def _open_line(self, flow: Flow, in_front: bool) -> _Line:
        if flow.priority not in self._levels:
            self._levels[flow.priority] = _Level()
            insort(self._priorities, flow.priority)
        level = self._levels[flow.priority]
        line = _Line(level.clock)
        turn = next(self._turns)
        if in_front and level.lines:
            line.counter = min(line.counter, level.first().counter)
        heapq.heappush(level.heap, (line.counter, -turn if in_front else turn, line))
        level.lines[flow.caller] = line
        self.num_callers += 1
        return line

    def _close_line(self, flow: Flow) -> None:
        lines = self._levels[flow.priority].lines
        del lines[flow.caller]
        self.num_callers -= 1
        if not lines:
            del self._levels[flow.priority]
            self._priorities.remove(flow.priority)


def next_victim(candidates: Reversible[Sequence], rows: Counter[Flow]) -> Sequence:
    """The worst priority, then the caller with the most rows, then the youngest."""

    def rank(sequence: Sequence) -> tuple[int, int]:
        return sequence.request.priority, rows[Flow.of(sequence)]

    return max(reversed(candidates), key=rank)


def may_preempt(waiting: Sequence, running: Sequence, rows: Counter[Flow]) -> bool:
    ours = Flow.of(waiting)
    theirs = Flow.of(running)
    if ours.priority != theirs.priority:
        return ours.priority < theirs.priority
    wanted = rows[ours] + 1 + waiting.num_forks_due
    return rows[theirs] >= _PREEMPTING_RATIO * wanted
