"""Continuous batching under one token budget.

There are no phases. Each step gives each sequence a span that closes the gap between its known and
its computed tokens, so chunked prefill, cache hits, decoding and drafts are the same case.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from octavo.engine.cache.manager import CacheManager
from octavo.engine.errors import InvalidRequestError
from octavo.engine.limits import Limits
from octavo.engine.request import Delta, Request
from octavo.engine.scheduling.beams import BeamSearch
from octavo.engine.scheduling.planning import Planned, Planning
from octavo.engine.scheduling.request_queue import RequestQueue
from octavo.engine.scheduling.results import NO_CHOICE, Choice, ResultReader
from octavo.engine.scheduling.sequence import NO_ROW, Sequence, sequences_for
from octavo.engine.step import FAILED, StepPlan, StepResult
from octavo.engine.structured import Guide

_NOT_FINITE = "the model's logits for this request are not finite; a wider dtype may help"


@dataclass(frozen=True, slots=True)
class Stats:
    num_running: int = 0
    num_waiting: int = 0
    num_used_blocks: int = 0
    num_preemptions: int = 0
    num_steps: int = 0


class Scheduler:
    """Several plans may be out at once. Their results must be retired in the same order."""

    def __init__(
        self,
        limits: Limits,
        *,
        max_num_seqs: int,
        token_budget: int,
        prefix_caching: bool,
        max_loras: int = 0,
        prompt_lookup_tokens: int = 0,
    ) -> None:
        self._limits = limits
        self._token_budget = token_budget
        self._lookup_tokens = prompt_lookup_tokens
        self._ledger = CacheManager(limits, prefix_caching, max_loras)
        self._seats = RequestQueue(self._ledger, max_num_seqs)
        self._requests: dict[str, dict[Sequence, None]] = {}  # their unfinished sequences
        self._searches: dict[str, BeamSearch] = {}
        self._in_flight: deque[Planning] = deque()
        self._num_steps = 0

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._in_flight)

    def stats(self) -> Stats:
        pool = self._ledger.pool
        return Stats(
            num_running=len(self._seats.running),
            num_waiting=len(self._seats.waiting),
            num_used_blocks=pool.num_blocks - pool.num_free,
            num_preemptions=self._seats.num_preemptions,
            num_steps=self._num_steps,
        )

    def queued_tokens(self) -> int:
        """Known and not yet computed. A waiting request's samples will share its prompt."""
        waiting = {s.request.request_id: s for s in self._seats.waiting}.values()
        encoding = sum(len(sequence.request.encoder_token_ids) for sequence in waiting)
        return encoding + sum(s.num_uncomputed for s in [*self._seats.running, *waiting])

    def bloom_filter(self) -> bytes:
        return self._ledger.pool.bloom_filter.packed()

    def add(self, request: Request, guide: Guide | None = None) -> None:
        """A request with `structured_outputs` comes with a guide: the engine knows no text."""
        self._limits.check(request)
        if request.request_id in self._requests:
            raise InvalidRequestError("request_id", f"{request.request_id!r} is already running")
        sequences = sequences_for(request, self._limits, self._lookup_tokens)
        if guide is not None and request.params.max_tokens != 0:
            for sequence in sequences:
                sequence.follow(guide)
        if sequences[0].num_candidates:
            self._searches[request.request_id] = BeamSearch(sequences[0])
        self._requests[request.request_id] = dict.fromkeys(sequences)
        self._seats.waiting.update(dict.fromkeys(sequences))

    def abort(self, request_id: str, index: int | None = None) -> None:
        """Drop a request, or one sample of it. Nothing more is reported for it."""
        for sequence in list(self._requests.get(request_id, ())):
            if index in (None, sequence.index):
                self._finish(sequence)

    def reset_prefix_cache(self) -> None:
        self._ledger.pool.forget_all()

    def plan(self) -> StepPlan | None:
        """Running sequences first, oldest first; then waiting ones, in order of arrival."""
        seats, step = self._seats, Planning(self._ledger, self._token_budget)
        preemptions_before, running = seats.num_preemptions, list(seats.running)
        for place, sequence in enumerate(running, 1):
            if sequence.num_computed < sequence.coasts_until and step.budget > 0:
                step.coasting.append(sequence)
                step.budget -= 1
                continue
            length = min(sequence.num_uncomputed, step.budget)
            if length > 0 and sequence.is_ready and self._make_room(sequence, length):
                step.add(sequence, length, reserved=len(running) - place)
        if seats.num_preemptions == preemptions_before:
            self._admit_waiting(step)
        # All that run may be waiting for siblings, which in turn wait for their rows or blocks.
        while step.is_empty and not self._in_flight and seats.running:
            seats.preempt_youngest()
            self._admit_waiting(step)
        if step.is_empty:
            return None
        self._in_flight.append(step)
        self._num_steps += 1
        return step.finish()

    def retire(self, result: StepResult) -> list[Delta]:
        """Take the result of the oldest plan that is out."""
        step = self._in_flight.popleft()
        reader, token_ids = ResultReader(result), iter(result.token_ids)
        deltas = self._retire_coasting(step.coasting, token_ids, reader)
        for planned in step.planned:
            sequence, span, reaches_end, _, prompt_scores, prompt_logits = planned
            sequence.num_spans_in_flight -= 1
            sequence.num_tokens_in_flight -= span.samples
            # Written even for a sequence that has ended: others may share these scores.
            if prompt_scores is not None and (count := span.score_until - span.score_from):
                scores = reader.prompt_scores(count, prompt_scores.top_k)
                prompt_scores.write(span.score_from + 1, scores)
            if prompt_logits is not None:
                prompt_logits[span.start : span.end] = reader.prompt_logits(span.end - span.start)
            params, num_candidates = sequence.request.params, sequence.num_candidates
            choices = [
                reader.choice(next(token_ids), params, num_candidates) for _ in range(span.samples)
            ]
            if reaches_end and not sequence.finished:
                deltas += self._advance(planned, choices or [NO_CHOICE])
        return deltas

    def _retire_coasting(
        self, coasting: list[Sequence], token_ids: Iterator[int], reader: ResultReader
    ) -> list[Delta]:
        """Nearly all tokens pass through here, so the plain case only makes its delta."""
        deltas = []
        for sequence, token_id in zip(coasting, token_ids, strict=False):
            sequence.num_spans_in_flight -= 1
            sequence.num_tokens_in_flight -= 1
            if sequence.wants_only_ids and token_id not in sequence.notable_token_ids:
                delta = Delta(sequence.request.request_id, sequence.index, [token_id])
                if not sequence.finished:
                    delta.num_cached_tokens = sequence.num_cached_tokens or 0
                    sequence.token_ids.append(token_id)
                    deltas.append(delta)
                continue
            choice = reader.choice(token_id, sequence.request.params, 0)
            if not sequence.finished:
                deltas += self._take(sequence, [choice], [])
        return deltas

    def _admit_waiting(self, step: Planning) -> None:
        # An encoder's input cannot be chunked, so the first admission of a step may overdraw.
        encoder_budget = math.inf
        while step.budget > 0 and (sequence := self._seats.next_in_line()):
            if (to_encode := self._seats.admit(sequence, encoder_budget)) is None:
                return
            step.budget -= to_encode
            length = min(sequence.num_uncomputed, max(step.budget, 1))
            step.add(sequence, length, reserved=0, encode=to_encode > 0)
            encoder_budget = step.budget

    def _make_room(self, sequence: Sequence, length: int) -> bool:
        """Free slots for `length` more tokens by preempting the youngest, which may be this one."""
        while self._ledger.spare_slots(sequence) < length:
            if self._seats.preempt_youngest() is sequence:
                return False
        return True

    def _advance(self, planned: Planned, choices: list[Choice]) -> list[Delta]:
        sequence = planned.sequence
        scores = planned.prompt_scores.joined() if planned.prompt_scores else None
        if choices[0].token_id == FAILED or (scores and np.isnan(scores.logprobs).any()):
            return [self._fail(sequence)]
        if search := self._searches.get(sequence.request.request_id):
            if sequence.num_generated == 0:
                search.about_prompt = sequence.new_delta(scores, planned.prompt_logits)
            return self._search(search, sequence, choices[0])

        deltas = self._take(sequence, choices, planned.draft)
        deltas[0].prompt_scores, deltas[0].prompt_logits = scores, planned.prompt_logits
        return deltas

    def _take(self, sequence: Sequence, choices: list[Choice], draft: list[int]) -> list[Delta]:
        if choices[0].token_id == FAILED:
            return [self._fail(sequence)]
        deltas = sequence.verify(choices, draft)
        self._ledger.publish(sequence)
        if deltas[-1].finish_reason:
            self._finish(sequence)
        return deltas

    def _search(self, search: BeamSearch, reporter: Sequence, choice: Choice) -> list[Delta]:
        if (successors := search.report(reporter, choice)) is None:
            return []
        siblings, parents = self._requests[reporter.request.request_id], dict(successors)
        for loser in [sequence for sequence in siblings if sequence not in parents]:
            self._finish(loser)  # first, so that forks can have their rows and blocks
        if not successors:
            return list(search.deltas())
        # A parent goes on as one of its own children, which then needs no copy.
        heirs = [p if parents[p] == token else self._seats.fork(p) for p, token in successors]
        for heir, (_, token_id) in zip(heirs, successors, strict=True):
            heir.assign(token_id)
            siblings[heir] = None
            if heir.row == NO_ROW:
                self._seats.wait_in_front(heir)
        search.go_on_with(heirs)
        return []

    def _fail(self, sequence: Sequence) -> Delta:
        self.abort(sequence.request.request_id)
        delta = sequence.new_delta()
        delta.finish_reason, delta.error = "error", _NOT_FINITE
        if sequence.guide is not None:
            cause = sequence.guide.error or "every token is banned, or the logits are not finite"
            delta.error, delta.error_param = (
                f"cannot be followed: {cause[:500]}",
                "structured_outputs",
            )
        return delta

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        self._seats.leave(sequence)
        request_id = sequence.request.request_id
        del self._requests[request_id][sequence]
        if not self._requests[request_id]:
            del self._requests[request_id]
            self._searches.pop(request_id, None)
