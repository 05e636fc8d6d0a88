"""Decides when a model drafts, for whom, and how far. It backs off where that would not pay."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from octavo.engine.scheduling.sequence import Sequence
from octavo.engine.step import TO_DRAFT

Proposer = Callable[[list[Sequence], int], list[list[int]]]  # up to so many tokens for each

_LEAST_CHANCE = 0.4  # that a draft token is kept; below it, it costs more than it saves
_MEMORY = 0.9  # what is left of earlier outcomes after each new one
_FIRST_PAUSE = 32  # steps
_LONGEST_PAUSE = 2048
_CHEAP_CATCH_UP = 64  # tokens


class _Trial(NamedTuple):
    sequence: Sequence
    num_proposed: int


class Speculation:
    """Without a `proposer` on the host, the device drafts with the model's MTP layer."""

    def __init__(self, most_tokens: int, free_tokens: int, proposer: Proposer | None) -> None:
        """A step of `free_tokens` takes little longer than a step of one."""
        self._most_tokens = most_tokens
        self._free_tokens = free_tokens
        self._proposer = proposer
        self._trials: list[_Trial] = []
        self._hits = 2.0
        self._misses = 0.0
        self._pause = 0  # the steps of the last one
        self._steps_to_wait = 0

    def is_due(self, running: Iterable[Sequence], batch_size: int) -> bool:
        """Once before each step. If so, retire the steps in flight, and call `propose`."""
        self._steps_to_wait -= 1
        if self._trials:
            return True
        return self._length(batch_size) > 0 and any(self._suits(s, batch_size) for s in running)

    def propose(self, running: Iterable[Sequence], batch_size: int) -> None:
        self._judge_trials()
        length = self._length(batch_size)
        chosen = [sequence for sequence in running if length and self._suits(sequence, batch_size)]
        if not chosen:
            return
        if self._proposer is None:
            drafts = [[TO_DRAFT] * length for _ in chosen]
        else:
            drafts = self._proposer(chosen, length)
        for sequence, draft in zip(chosen, drafts, strict=True):
            if not draft:  # the draft model is still catching up
                continue
            assert sequence.allocation is not None
            sequence.allocation.fast_path_end = 0
            sequence.proposal.token_ids = draft
            sequence.proposal.length = len(sequence.tokens.ids)
            self._trials.append(_Trial(sequence, len(draft)))

    @property
    def _chance(self) -> float:
        """That a draft token is right, if those before it are."""
        return self._hits / (self._hits + self._misses)

    def _length(self, batch_size: int) -> int:
        if self._steps_to_wait >= 0 or not batch_size:
            return 0
        length = min(self._most_tokens, self._free_tokens // batch_size - 1)
        while length > 1 and self._chance**length < _LEAST_CHANCE:
            length -= 1
        return max(length, 0)

    def _suits(self, sequence: Sequence, batch_size: int) -> bool:
        tokens = sequence.tokens
        allocation = sequence.allocation
        assert allocation is not None
        length = len(tokens.ids)
        num_left = sequence.stop_rule.max_length - length
        is_decoding = max(allocation.num_computed, allocation.write_from) >= length - 1
        if sequence.search or not (tokens.num_generated and is_decoding and num_left > 1):
            return False
        if sequence.drafter is not None and sequence.drafter.propose(tokens.ids, 1):
            return False  # that draft costs nothing
        if self._proposer is None:
            return sequence.guide is None  # a grammar needs its draft on the host
        # A draft model must first run the tokens that it has not seen.
        num_unseen = length - sequence.proposal.length
        worthwhile = _CHEAP_CATCH_UP + self._free_tokens * num_left / batch_size
        return not sequence.proposal.is_refused and num_unseen <= worthwhile

    def _judge_trials(self) -> None:
        """After failures it pauses, ever longer, and then tries with a single token."""
        num_accepted = 0
        num_judged = 0
        for sequence, num_proposed in self._trials:
            sequence.proposal.token_ids = []  # if it found no room in the step
            num_gained = len(sequence.tokens.ids) - sequence.proposal.length
            if num_gained and not sequence.finished:
                self._hits = _MEMORY * self._hits + num_gained - 1
                num_missed = 1 if num_gained <= num_proposed else 0
                self._misses = _MEMORY * self._misses + num_missed
                num_accepted += num_gained - 1
                num_judged += 1
        self._trials = []

        if self._chance >= _LEAST_CHANCE:
            self._pause = 0
        elif num_judged and num_accepted < _LEAST_CHANCE * num_judged:
            self._pause = min(max(4 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            self._steps_to_wait = self._pause
