"""Continuous batching under one token budget.

There are no phases. Each step gives each sequence a span that closes the gap between its known and
its computed tokens, so chunked prefill, cache hits, decoding and drafts are the same case.
"""

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from octavo.engine.cache.manager import CacheManager
from octavo.engine.errors import InvalidRequestError
from octavo.engine.limits import Limits
from octavo.engine.request import Delta, Request
from octavo.engine.scheduling.batching import fill_step
from octavo.engine.scheduling.beams import BeamSearch
from octavo.engine.scheduling.planning import PlanBuilder, PlannedSpan
from octavo.engine.scheduling.prompt_scoring import PromptScoring
from octavo.engine.scheduling.request_queue import RequestQueue
from octavo.engine.scheduling.results import NO_CHOICE, Choice, ResultReader
from octavo.engine.scheduling.sequence import Sequence, aborted, sequences_for
from octavo.engine.step import FAILED, StepPlan, StepResult
from octavo.engine.structured import Guide

_NOT_FINITE = "the model's logits for this request are not finite; a wider dtype may help"
_NO_TOKEN_ALLOWED = "every token is banned, or the logits are not finite"


@dataclass(frozen=True, slots=True)
class Stats:
    num_running: int = 0
    num_waiting: int = 0
    num_used_blocks: int = 0  # out of `Limits.num_kv_blocks`
    num_preemptions: int = 0
    num_steps: int = 0
    num_waiting_callers: int = 0  # one that waits at two priorities counts twice
    num_host_blocks: int = 0  # that hold a prefix, out of `Limits.num_host_blocks`
    num_loaded_blocks: int = 0  # from the host tier, ever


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
        self._max_num_seqs = max_num_seqs
        self._token_budget = token_budget
        self._lookup_tokens = prompt_lookup_tokens
        prefix_caching &= not limits.is_encoder  # its KV depends on the tokens that follow
        self._cache = CacheManager(
            limits, token_budget=token_budget, prefix_caching=prefix_caching, max_loras=max_loras
        )
        self._queue = RequestQueue(self._cache, max_num_seqs)
        self._requests: dict[str, dict[Sequence, None]] = {}  # their unfinished sequences
        self._searches: dict[str, BeamSearch] = {}
        self._in_flight: deque[PlanBuilder] = deque()
        self._num_steps = 0

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._in_flight)

    @property
    def running(self) -> Collection[Sequence]:
        return self._queue.running

    @property
    def batch_size(self) -> int:
        """The sequences that run, or soon will."""
        return min(len(self._queue.running) + len(self._queue.waiting), self._max_num_seqs)

    def stats(self) -> Stats:
        return Stats(
            num_running=len(self._queue.running),
            num_waiting=len(self._queue.waiting),
            num_used_blocks=self._cache.num_used_blocks,
            num_preemptions=self._queue.num_preemptions,
            num_steps=self._num_steps,
            num_waiting_callers=self._queue.waiting.num_callers,
            num_host_blocks=self._cache.host.pool.num_occupied,
            num_loaded_blocks=self._cache.host.num_loaded,
        )

    def queued_tokens(self) -> int:
        """Known and not yet computed. A waiting request's samples will share its prompt."""
        one_per_request = {each.request.request_id: each for each in self._queue.waiting}
        total = sum(sequence.num_uncomputed for sequence in self._queue.running)
        for sequence in one_per_request.values():
            total += sequence.tokens.encoder_length + sequence.num_uncomputed
        return total

    def blocked_requests(self) -> list[str]:
        return self._queue.blocked_requests()

    def bloom_filter(self) -> bytes:
        return self._cache.pool.bloom_filter.packed()

    def host_bloom_filter(self) -> bytes | None:
        pool = self._cache.host.pool
        return pool.bloom_filter.packed() if pool.num_blocks else None

    def add(self, request: Request, guide: Guide | None = None) -> None:
        """A guided request comes with a guide: the engine knows no text."""
        self._limits.check(request)
        if request.request_id in self._requests:
            raise InvalidRequestError("request_id", f"{request.request_id!r} is already running")
        sequences = sequences_for(request, guide, self._limits, self._lookup_tokens)
        if sequences[0].search is not None:
            self._searches[request.request_id] = BeamSearch(sequences[0])
        self._requests[request.request_id] = dict.fromkeys(sequences)
        for sequence in sequences:
            self._queue.waiting.add(sequence)

    def abort(self, request_id: str, index: int | None = None) -> None:
        """Drop a request, or one sample of it. Nothing more is reported for it."""
        for sequence in list(self._requests.get(request_id, ())):
            if index in (None, sequence.index):
                self._queue.keep_state(sequence)
                self._finish(sequence)

    def abort_all(self) -> list[Delta]:
        """Returns the last delta of every sample. No plan may be out."""
        deltas = []
        for request_id, sequences in list(self._requests.items()):
            deltas += aborted(list(sequences))
            self.abort(request_id)
        return deltas

    def drop_device_state(self) -> None:
        """Nothing that the device holds is used again: KV, scores or adapters. No plan may be out.

        Sequences compute their KV anew. Searches begin again, as their scores would be stale too.
        """
        for search in list(self._searches.values()):
            self.abort(search.request.request_id)
            self.add(search.request, search.first_guide)
        while self._queue.running:
            self._queue.preempt_youngest()
        self._cache.reset()
        self._cache.lora_slots.clear()

    def reset_prefix_cache(self) -> None:
        """No later request reuses KV or scores that depend on anything planned before now."""
        self._cache.reset()

    def plan(self) -> StepPlan | None:
        may_chunk = not self._limits.is_encoder
        step = PlanBuilder(self._cache, self._token_budget, self._queue.waiting, may_chunk)
        fill_step(step, self._queue, self._cache, is_alone=not self._in_flight)
        if step.is_empty:
            return None
        self._in_flight.append(step)
        self._num_steps += 1
        return step.finish()

    def retire(self, result: StepResult) -> list[Delta]:
        """Take the result of the oldest plan that is out."""
        step = self._in_flight.popleft()
        reader = ResultReader(result)
        token_ids = iter(result.token_ids)
        deltas = self._retire_decodes(step.decodes, token_ids, reader)
        for planned in step.planned:
            deltas += self._retire_span(planned, token_ids, reader)
        return deltas

    def _retire_decodes(
        self, decodes: list[Sequence], token_ids: Iterator[int], reader: ResultReader
    ) -> list[Delta]:
        """Nearly all tokens pass through here, so the plain case only makes its delta."""
        deltas = []
        for sequence, token_id in zip(decodes, token_ids, strict=False):
            in_flight = sequence.in_flight
            in_flight.num_spans -= 1
            in_flight.num_tokens -= 1
            if sequence.wants_only_ids and token_id not in sequence.stop_rule.ids_to_check:
                if not sequence.finished:
                    sequence.tokens.ids.append(token_id)
                    delta = Delta(sequence.request.request_id, sequence.index, [token_id])
                    delta.num_cached_tokens = sequence.num_cached_tokens or 0
                    deltas.append(delta)
                continue
            choice = reader.choice(token_id, sequence.request.params, 0)
            if not sequence.finished:
                deltas += self._advance(sequence, [choice], [], None)
        return deltas

    def _retire_span(
        self, planned: PlannedSpan, token_ids: Iterator[int], reader: ResultReader
    ) -> list[Delta]:
        sequence, span, reaches_end, draft, scoring = planned
        sequence.in_flight.num_spans -= 1
        sequence.in_flight.num_tokens -= span.samples
        if scoring is not None:  # even if the sequence has ended: others may share its scores
            scoring.read(span, reader)
        if span.num_to_draft:
            draft = reader.drafts(span.num_to_draft)
        params = sequence.request.params
        num_candidates = sequence.num_candidates
        choices = [
            reader.choice(next(token_ids), params, num_candidates) for _ in range(span.samples)
        ]
        if not reaches_end or sequence.finished:
            return []
        return self._advance(sequence, choices or [NO_CHOICE], draft, scoring)

    def _advance(
        self,
        sequence: Sequence,
        choices: list[Choice],
        draft: list[int],
        scoring: PromptScoring | None,
    ) -> list[Delta]:
        """Take what was sampled at a sequence's end. `scoring` is set if that was its prompt's."""
        prompt_scores = None
        prompt_logits = None
        pooled = None
        if scoring is not None:
            prompt_scores = None if scoring.scores is None else scoring.scores.joined()
            prompt_logits = scoring.logits
            pooled = scoring.pooled
        prompt_failed = prompt_scores is not None and np.isnan(prompt_scores.logprobs).any()
        pooling_failed = pooled is not None and not np.isfinite(pooled).all()
        if prompt_failed or pooling_failed or choices[0].token_id == FAILED:
            return [self._fail(sequence)]

        if sequence.search is not None:
            search = self._searches[sequence.request.request_id]
            if sequence.tokens.num_generated == 0:
                search.prompt_delta = sequence.new_delta()
                search.prompt_delta.prompt_scores = prompt_scores
                search.prompt_delta.prompt_logits = prompt_logits
            return self._advance_search(search, sequence, choices[0])

        deltas = sequence.verify(choices, draft)
        deltas[0].prompt_scores = prompt_scores
        deltas[0].prompt_logits = prompt_logits
        deltas[0].pooled = pooled
        if sequence.allocation is not None:
            self._cache.prefixes.publish(sequence.allocation)
            if deltas[-1].finish_reason:  # a conversation's next turn begins with all of it
                self._cache.keep(sequence.allocation)
        if deltas[-1].finish_reason:
            self._finish(sequence)
        return deltas

    def _advance_search(self, search: BeamSearch, beam: Sequence, choice: Choice) -> list[Delta]:
        successors = search.report(beam, choice)
        if successors is None:
            return []
        siblings = self._requests[beam.request.request_id]
        last_token_of = dict(successors)
        for loser in [sequence for sequence in siblings if sequence not in last_token_of]:
            self._finish(loser)  # first, so that forks can have their rows and blocks
        if not successors:
            return list(search.deltas())

        children = []
        for parent, token_id in successors:
            # A parent goes on as its own last child, which then needs no copy.
            is_last = token_id == last_token_of[parent]
            children.append(parent if is_last else self._queue.fork(parent))
        for child, (_, token_id) in zip(children, successors, strict=True):
            child.assign(token_id)
            siblings[child] = None
            if child.allocation is None:
                self._queue.wait_in_front(child)
        search.continue_with(children)
        return []

    def _fail(self, sequence: Sequence) -> Delta:
        self.abort(sequence.request.request_id)
        delta = sequence.new_delta()
        delta.finish_reason = "error"
        if sequence.guide is None:
            delta.error = _NOT_FINITE
        else:
            cause = sequence.guide.error or _NO_TOKEN_ALLOWED
            delta.error = f"cannot be followed: {cause[:500]}"
            has_grammar = sequence.request.params.structured_outputs is not None
            delta.error_param = "structured_outputs" if has_grammar else "thinking_token_budget"
        return delta

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        self._queue.remove(sequence)
        request_id = sequence.request.request_id
        del self._requests[request_id][sequence]
        if not self._requests[request_id]:
            del self._requests[request_id]
            self._searches.pop(request_id, None)
