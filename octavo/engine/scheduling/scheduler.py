"""Continuous batching under one token budget.

There are no phases. Each step gives each sequence a span that closes the gap between its known and
its computed tokens, so chunked prefill, cache hits and decoding are the same case.
"""

import math
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from octavo.engine.errors import InvalidRequestError
from octavo.engine.limits import Limits
from octavo.engine.request import Delta, Request
from octavo.engine.scheduling.block_ledger import BlockLedger
from octavo.engine.scheduling.keys import root_key
from octavo.engine.scheduling.prompt_scores import PromptScores
from octavo.engine.scheduling.results import NO_CHOICE, Choice, ResultReader
from octavo.engine.scheduling.sequence import NO_ROW, Sequence
from octavo.engine.step import FAILED, RowSetup, Span, Spans, StepPlan, StepResult

_NOT_FINITE = "the model's logits for this request are not finite; a wider dtype may help"


@dataclass(frozen=True, slots=True)
class Stats:
    num_running: int = 0
    num_waiting: int = 0
    num_used_blocks: int = 0
    num_preemptions: int = 0
    num_steps: int = 0


class _Planned(NamedTuple):
    """What is needed to read a span's result. By then the sequence may have moved on or ended."""

    sequence: Sequence
    span: Span
    reaches_end: bool
    prompt_scores: PromptScores | None
    prompt_logits: np.ndarray | None


@dataclass(slots=True)
class _Draft:
    budget: int
    planned: list[_Planned] = field(default_factory=list)
    setups: list[RowSetup] = field(default_factory=list)
    new_blocks: list[tuple[int, int, int]] = field(default_factory=list)


class Scheduler:
    """Several plans may be out at once. Their results must be retired in the same order."""

    def __init__(
        self, limits: Limits, *, max_num_seqs: int, token_budget: int, prefix_caching: bool
    ) -> None:
        self._limits = limits
        self._token_budget = token_budget
        self._ledger = BlockLedger(limits, prefix_caching)
        self._free_rows = list(reversed(range(max_num_seqs)))
        self._requests: dict[str, dict[int, Sequence]] = {}  # unfinished samples, by index
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._running: dict[Sequence, None] = {}  # oldest first
        self._in_flight: deque[list[_Planned]] = deque()
        self._num_preemptions = 0
        self._num_steps = 0

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._in_flight)

    def stats(self) -> Stats:
        pool = self._ledger.pool
        return Stats(
            num_running=len(self._running),
            num_waiting=len(self._waiting),
            num_used_blocks=pool.num_blocks - pool.num_free,
            num_preemptions=self._num_preemptions,
            num_steps=self._num_steps,
        )

    def queued_tokens(self) -> int:
        """Known and not yet computed. A waiting request's samples will share its prompt."""
        waiting = {s.request.request_id: s for s in self._waiting}.values()
        encoding = sum(len(sequence.request.encoder_token_ids) for sequence in waiting)
        return encoding + sum(s.num_uncomputed for s in [*self._running, *waiting])

    def cache_sketch(self) -> bytes:
        return self._ledger.pool.sketch.packed()

    def add(self, request: Request) -> None:
        self._limits.check(request)
        if request.request_id in self._requests:
            raise InvalidRequestError("request_id", f"{request.request_id!r} is already running")
        root = root_key(request)
        samples = {
            index: Sequence(request, index, output, root, self._limits)
            for index, output in request.samples.items()
        }
        self._requests[request.request_id] = samples
        self._waiting.update(dict.fromkeys(samples.values()))

    def abort(self, request_id: str, index: int | None = None) -> None:
        """Drop a request, or one sample of it. Nothing more is reported for it."""
        for sequence in list(self._requests.get(request_id, {}).values()):
            if index in (None, sequence.index):
                self._finish(sequence)

    def reset_prefix_cache(self) -> None:
        self._ledger.pool.forget_all()

    def plan(self) -> StepPlan | None:
        """Running sequences first, oldest first; then waiting ones, in order of arrival."""
        draft = _Draft(self._token_budget)
        preemptions_before = self._num_preemptions
        for sequence in list(self._running):
            length = min(sequence.num_uncomputed, draft.budget)
            if sequence.row != NO_ROW and length > 0 and self._grow(sequence, length, draft):
                self._add_span(sequence, length, draft)
        if self._num_preemptions == preemptions_before:
            while self._waiting and self._admit(next(iter(self._waiting)), draft):
                pass
        if not draft.planned:
            return None
        self._in_flight.append(draft.planned)
        self._num_steps += 1
        spans = Spans.of([planned.span for planned in draft.planned])
        return StepPlan(spans, draft.setups, draft.new_blocks)

    def retire(self, result: StepResult) -> list[Delta]:
        """Take the result of the oldest plan that is out."""
        deltas = []
        reader = ResultReader(result)
        for planned in self._in_flight.popleft():
            sequence, span, reaches_end, prompt_scores, prompt_logits = planned
            sequence.num_spans_in_flight -= 1
            sequence.num_tokens_in_flight -= span.samples
            # Written even for a sequence that has ended: others may share these scores.
            if prompt_scores is not None and (count := span.score_until - span.score_from):
                scores = reader.prompt_scores(count, prompt_scores.top_k)
                prompt_scores.write(span.score_from + 1, scores)
            if prompt_logits is not None:
                prompt_logits[span.start : span.end] = reader.prompt_logits(span.end - span.start)
            choice = reader.choice(sequence.request.params) if span.samples else NO_CHOICE
            if reaches_end and not sequence.finished:
                deltas.append(self._advance(planned, choice))
        return deltas

    def _admit(self, sequence: Sequence, draft: _Draft) -> bool:
        # A preempted sequence is set up from its tokens, so they must all have arrived.
        if draft.budget <= 0 or not self._free_rows or sequence.num_spans_in_flight:
            return False
        # An encoder's input cannot be chunked, so the first admission of a step may overdraw.
        to_encode = self._ledger.admit(sequence, draft.budget if draft.setups else math.inf)
        if to_encode is None:
            return False
        del self._waiting[sequence]
        self._running[sequence] = None
        sequence.row = self._free_rows.pop()
        draft.setups.append(
            RowSetup(
                row=sequence.row,
                request=sequence.request,
                seed=sequence.request.seed + sequence.index,
                token_ids=list(sequence.token_ids),
                stop_token_ids=sequence.stop_token_ids,
                blocks=list(sequence.blocks),
                encoder_blocks=sequence.encoder_blocks,
                encode=to_encode > 0,
            )
        )
        draft.budget -= to_encode
        self._add_span(sequence, min(sequence.num_uncomputed, max(draft.budget, 1)), draft)
        return True

    def _grow(self, sequence: Sequence, length: int, draft: _Draft) -> bool:
        """Find slots for `length` more tokens, preempting the youngest, which may be this one."""
        pool = self._ledger.pool
        while len(sequence.blocks) * self._limits.block_size < sequence.num_computed + length:
            if pool.num_free:
                [block] = pool.allocate(1)
                draft.new_blocks.append((sequence.row, len(sequence.blocks), block))
                sequence.blocks.append(block)
                continue
            youngest = next(reversed(self._running))
            self._vacate(youngest)
            self._waiting[youngest] = None
            self._waiting.move_to_end(youngest, last=False)
            self._num_preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _add_span(self, sequence: Sequence, length: int, draft: _Draft) -> None:
        span = sequence.next_span(length)
        reaches_end = span.end == sequence.length
        draft.planned.append(
            _Planned(sequence, span, reaches_end, sequence.prompt_scores, sequence.prompt_logits)
        )
        draft.budget -= length

        sequence.num_computed = span.end
        sequence.num_spans_in_flight += 1
        sequence.num_tokens_in_flight += span.samples
        self._ledger.publish(sequence)
        if reaches_end:
            sequence.owes_prompt = False
            sequence.prompt_scores = sequence.prompt_logits = None

    def _advance(self, planned: _Planned, choice: Choice) -> Delta:
        sequence = planned.sequence
        prompt_scores = planned.prompt_scores.joined() if planned.prompt_scores else None
        if choice.token_id == FAILED or (prompt_scores and np.isnan(prompt_scores.logprobs).any()):
            return self._fail(sequence)
        delta = sequence.advance(choice.token_id)
        delta.scores, delta.logits = choice.scores, choice.logits
        delta.prompt_scores, delta.prompt_logits = prompt_scores, planned.prompt_logits
        self._ledger.publish(sequence)
        if delta.finish_reason:
            self._finish(sequence)
        return delta

    def _fail(self, sequence: Sequence) -> Delta:
        self.abort(sequence.request.request_id)
        delta = sequence.new_delta()
        delta.finish_reason, delta.error = "error", _NOT_FINITE
        return delta

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        if sequence.row == NO_ROW:
            del self._waiting[sequence]
        else:
            self._vacate(sequence)
        samples = self._requests[sequence.request.request_id]
        del samples[sequence.index]
        if not samples:
            del self._requests[sequence.request.request_id]

    def _vacate(self, sequence: Sequence) -> None:
        # Safe with its spans still in flight: whoever gets the row or a block runs after them.
        del self._running[sequence]
        self._free_rows.append(sequence.row)
        sequence.row = NO_ROW
        self._ledger.release(sequence)
