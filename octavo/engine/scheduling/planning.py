"""One step's plan, from its first span until its result is retired."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from octavo.engine.cache.allocation import Allocation
from octavo.engine.cache.manager import CacheManager
from octavo.engine.scheduling.prompt_scoring import PromptScoring
from octavo.engine.scheduling.sequence import Sequence
from octavo.engine.scheduling.snapshots import take_snapshots
from octavo.engine.step import (
    MAX_DRAFTED_PER_STEP,
    TO_DRAFT,
    RowSetup,
    Span,
    Spans,
    StepPlan,
    TableUpdate,
)


class PlannedSpan(NamedTuple):
    """What is needed to read a span's result. By then the sequence may have moved on or ended."""

    sequence: Sequence
    span: Span
    reaches_end: bool
    draft: list[int]
    scoring: PromptScoring | None


class PlanBuilder:
    def __init__(
        self, cache: CacheManager, budget: int, waiting: Iterable[Sequence], may_chunk: bool
    ) -> None:
        self.budget = budget
        self.whole_budget = budget
        self.may_chunk = may_chunk
        self.has_admitted = False
        # The decode fast path: one token each, in a block that they have. Their spans come first.
        self.decodes: list[Sequence] = []
        self.planned: list[PlannedSpan] = []
        self._cache = cache
        self._waiting = waiting
        self._draft_budget = MAX_DRAFTED_PER_STEP
        self._setups: list[RowSetup] = []
        self._table_updates: list[TableUpdate] = []
        self._new_tokens: list[tuple[int, int, int]] = []
        self._masks: list[np.ndarray] = []

    @property
    def is_empty(self) -> bool:
        return not self.planned and not self.decodes

    @property
    def encoder_budget(self) -> float:
        """An encoder's input cannot be chunked, so the first admission of a step may overdraw."""
        return self.budget if self.has_admitted else math.inf

    def add(self, sequence: Sequence, length: int, reserved: int) -> None:
        """The cache must have room. Drafts never take the last `reserved` tokens of the budget."""
        allocation = sequence.allocation
        assert allocation is not None
        self._update_row(sequence, allocation)

        start = allocation.num_computed
        end = start + length
        reaches_end = end == sequence.length
        draft: list[int] = []
        if reaches_end and (sequence.drafter is not None or sequence.proposal.token_ids):
            draft = self._propose_draft(sequence, allocation, end, self.budget - length - reserved)
        if reaches_end and sequence.guide is not None:
            masks = sequence.guide.masks(draft)
            self._masks.append(masks)
            del draft[len(masks) - 1 :]  # from the first token that the grammar forbids
        for position, token_id in enumerate(draft, end):
            if token_id != TO_DRAFT:
                self._new_tokens.append((allocation.row, position, token_id))
        self._draft_budget -= len(draft)
        self.budget -= length + len(draft)

        scoring = sequence.scoring
        start_state = allocation.state
        self._table_updates += self._cache.grow(allocation, end + len(draft))
        allocation.num_drafted = len(draft)
        span = _start_span(sequence, range(start, end), start_state, reaches_end, draft)
        scores = None if scoring is None else scoring.scores
        self._cache.prefixes.publish(allocation, scores)
        if start < sequence.tokens.prompt_length <= end:
            self._cache.prefixes.publish_partial(allocation, scores)
        states = self._cache.states
        if states is not None and self._cache.prefixes.accepts(allocation):
            known = range(start, min(end, len(sequence.tokens.ids)))
            take_snapshots(states, sequence, known, self._waiting, self._cache.block_size)
        self.planned.append(PlannedSpan(sequence, span, reaches_end, draft, scoring))
        if reaches_end:
            sequence.scoring = None
            sequence.proposal.token_ids = []
            owns_state = states is None or states.pool.is_private(allocation.state)
            if owns_state and not (draft or sequence.drafter or sequence.guide or sequence.search):
                block_size = self._cache.block_size
                end_of_block = math.ceil(end / block_size) * block_size
                allocation.fast_path_end = min(end_of_block, sequence.stop_rule.max_length - 2)

    def finish(self) -> StepPlan:
        rows = []
        positions = []
        states = []
        for sequence in self.decodes:
            allocation = sequence.allocation
            assert allocation is not None
            rows.append(allocation.row)
            positions.append(allocation.num_computed)
            states.append(allocation.state)
            allocation.num_computed += 1
            in_flight = sequence.in_flight
            in_flight.num_spans += 1
            in_flight.num_tokens += 1
        spans = Spans.of([planned.span for planned in self.planned])
        copies = self._cache.take_copies()
        return StepPlan(
            spans=spans.after_decodes(rows, positions, states),
            setups=self._setups,
            table_updates=self._table_updates,
            new_tokens=self._new_tokens,
            masks=self._masks,
            slot_copies=copies.slots,
            snapshots=[] if self._cache.states is None else self._cache.states.end_step(),
            block_copies=copies.blocks,
            adapters=self._cache.lora_slots.take_loads(),
            host_blocks=self._cache.host.end_step(),
            host_states=None if self._cache.states is None else self._cache.states.host.end_step(),
        )

    def _update_row(self, sequence: Sequence, allocation: Allocation) -> None:
        """Tell the device what it does not know about the sequence."""
        search = sequence.search
        if not allocation.is_set_up:
            self._setups.append(_row_setup(sequence, allocation))
            allocation.is_set_up = True
        elif search is not None and search.has_unsent_token:
            token_ids = sequence.tokens.ids
            self._new_tokens.append((allocation.row, len(token_ids) - 1, token_ids[-1]))
        if search is not None:
            search.has_unsent_token = False

    def _propose_draft(
        self, sequence: Sequence, allocation: Allocation, start: int, most: int
    ) -> list[int]:
        """A draft is not worth a preemption, so it takes only blocks that are free."""
        draft = sequence.propose_draft(min(most, self._draft_budget))
        while draft and not self._cache.can_grow(allocation, start + len(draft)):
            draft.pop()
        return draft


def _row_setup(sequence: Sequence, allocation: Allocation) -> RowSetup:
    request = sequence.request
    if request.adapter is not None:  # a plan goes to every rank, and they have the weights
        request = replace(request, adapter=None)
    return RowSetup(
        row=allocation.row,
        request=request,
        seed=request.seed + sequence.index,
        token_ids=list(sequence.tokens.ids),
        stop_token_ids=sequence.stop_rule.token_ids,
        block_tables=[list(table) for table in allocation.tables],
        encode=allocation.num_to_encode > 0,
        adapter_slot=allocation.adapter_slot,
        num_candidates=sequence.num_candidates,
    )


def _start_span(
    sequence: Sequence, positions: range, start_state: int, reaches_end: bool, draft: list[int]
) -> Span:
    """The span of these positions and the draft, which now counts as in flight."""
    allocation = sequence.allocation
    assert allocation is not None
    start = positions.start
    end = positions.stop
    num_drafted = len(draft)
    num_samples = num_drafted
    may_generate = sequence.tokens.prompt_length <= end < sequence.stop_rule.max_length
    if reaches_end and may_generate:
        num_samples += 1

    in_flight = sequence.in_flight
    in_flight.num_spans += 1
    in_flight.num_tokens += num_samples
    needs_host = num_drafted > 0 or sequence.search is not None or sequence.guide is not None
    in_flight.awaits_host = needs_host and num_samples > 0

    score_from = start
    score_until = start
    returns_logits = False
    if sequence.scoring is not None:
        score_from, score_until = sequence.scoring.scoring_positions(start, end)
        returns_logits = sequence.scoring.logits is not None
    return Span(
        allocation.row,
        start,
        end + num_drafted,
        allocation.write_from,
        score_from,
        score_until,
        returns_logits,
        num_samples,
        draft.count(TO_DRAFT),
        start_state,
        allocation.state,
    )
