"""One step's plan while it is being made."""

from typing import NamedTuple

import numpy as np

from octavo.engine.cache.manager import CacheManager
from octavo.engine.cache.prompt_scores import PromptScores
from octavo.engine.scheduling.sequence import Sequence
from octavo.engine.step import MAX_DRAFTED_PER_STEP, RowSetup, Span, Spans, StepPlan


class Planned(NamedTuple):
    """What is needed to read a span's result. By then the sequence may have moved on or ended."""

    sequence: Sequence
    span: Span
    reaches_end: bool
    draft: list[int]
    prompt_scores: PromptScores | None
    prompt_logits: np.ndarray | None


class Planning:
    def __init__(self, ledger: CacheManager, budget: int) -> None:
        self.budget = budget
        self.planned: list[Planned] = []
        self.coasting: list[Sequence] = []  # their spans are one token each, and come first
        self._ledger = ledger
        self._draft_budget = MAX_DRAFTED_PER_STEP
        self._setups: list[RowSetup] = []
        self._new_blocks: list[tuple[int, int, int]] = []
        self._new_tokens: list[tuple[int, int, int]] = []
        self._masks: list[np.ndarray] = []

    def add(self, sequence: Sequence, length: int, reserved: int, encode: bool = False) -> None:
        """Its slots must be free. Guesses never take the last `reserved` tokens of the budget."""
        row, num_known = sequence.row, len(sequence.token_ids)
        if not sequence.is_set_up:
            self._setups.append(sequence.set_up(encode))
        elif sequence.has_unsent_token:
            self._new_tokens.append((row, num_known - 1, sequence.token_ids[-1]))
        sequence.has_unsent_token = False

        reaches_end = sequence.num_computed + length == sequence.length
        draft = []
        if reaches_end and sequence.drafter is not None:
            spare_slots = self._ledger.spare_slots(sequence) - length
            draft = sequence.guess(
                min(self.budget - length - reserved, self._draft_budget, spare_slots)
            )
        if reaches_end and sequence.guide is not None:
            self._masks.append(sequence.guide.masks(draft))
            del draft[len(self._masks[-1]) - 1 :]
        if draft:
            self._new_tokens += [(row, *cell) for cell in enumerate(draft, num_known)]
            self._draft_budget -= len(draft)
        span = sequence.start_span(length, len(draft))
        self._new_blocks += [(row, *cell) for cell in self._ledger.grow(sequence)]
        self._ledger.publish(sequence)
        self.budget -= span.end - span.start
        self.planned.append(
            Planned(
                sequence, span, reaches_end, draft, sequence.prompt_scores, sequence.prompt_logits
            )
        )
        if reaches_end:
            sequence.owes_prompt = False
            sequence.prompt_scores = sequence.prompt_logits = None
            if not (sequence.drafter or sequence.guide or sequence.num_candidates):
                sequence.coasts_until = min(
                    self._ledger.capacity(sequence), sequence.max_length - 2
                )

    @property
    def is_empty(self) -> bool:
        return not self.planned and not self.coasting

    def finish(self) -> StepPlan:
        rows = [sequence.row for sequence in self.coasting]
        positions = [sequence.num_computed for sequence in self.coasting]
        for sequence in self.coasting:
            sequence.num_computed += 1
            sequence.num_spans_in_flight += 1
            sequence.num_tokens_in_flight += 1
        spans = Spans.of([planned.span for planned in self.planned]).after_single_tokens(
            rows, positions
        )
        return StepPlan(
            spans,
            self._setups,
            self._new_blocks,
            self._new_tokens,
            self._masks,
            *self._ledger.take_transfers(),
        )
