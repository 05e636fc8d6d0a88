"""One sample or beam of a request, from arrival to its last token."""

from copy import copy
from dataclasses import replace

import numpy as np

from octavo.engine.cache.keys import root_key
from octavo.engine.cache.prompt_scores import PromptScores
from octavo.engine.limits import Limits
from octavo.engine.request import Delta, Request
from octavo.engine.scheduling.drafts import Drafter
from octavo.engine.scheduling.results import Choice
from octavo.engine.scores import TokenScores
from octavo.engine.step import FAILED, NO_ADAPTER, RowSetup, Span
from octavo.engine.structured import Guide

NO_ROW = -1


class Sequence:
    def __init__(
        self, request: Request, index: int, output: list[int], root_key: bytes, limits: Limits
    ) -> None:
        params = request.params
        self.request = request
        self.index = index
        self.token_ids = request.prompt_token_ids + output
        self.prompt_length = len(request.prompt_token_ids)
        self.max_length = self.prompt_length + limits.max_new_tokens(request)
        self._context_length = limits.max_model_len
        eos_token_ids = () if params.ignore_eos else limits.eos_token_ids
        self.stop_token_ids = frozenset([*eos_token_ids, *(params.stop_token_ids or ())])
        word_endings = (word[-1] for word in request.stop_word_ids)
        self.notable_token_ids = self.stop_token_ids.union(word_endings, [FAILED])
        self.wants_only_ids = params.logprobs is None and not params.return_logits
        self.root_key = root_key
        self.keys: list[bytes] = []
        self.num_cached_tokens: int | None = None  # as found at the first admission
        self.finished = False
        self.drafter: Drafter | None = None
        self.guide: Guide | None = None
        self.num_candidates = 0  # if set, a search chooses its tokens, from so many at a time

        # The samples of a request share a prompt, so only the first reports on it.
        self.owes_prompt = index == 0 and not output
        # Held only while the spans that fill them are being planned.
        self.prompt_scores: PromptScores | None = None
        self.prompt_logits: np.ndarray | None = None

        self.num_spans_in_flight = 0
        self.num_tokens_in_flight = 0  # sampled on the device, not yet known here
        self._awaits_verdict = False  # the device's tokens are not final, so it cannot run ahead

        # What it holds while it runs.
        self.row = NO_ROW
        self.is_set_up = False
        self.has_unsent_token = False  # its last token was chosen here, not on the device
        self.adapter_slot = NO_ADAPTER
        self.blocks: list[int] = []
        self.encoder_blocks: list[int] = []
        self.num_computed = 0  # counted when planned, not when retired
        self.write_from = 0
        self.num_published = 0
        # Before this position, a step only adds one token: it takes no block and is not the last.
        self.coasts_until = 0

    @property
    def length(self) -> int:
        """In positions. The last token of a prompt that is only scored may have none."""
        return min(len(self.token_ids) + self.num_tokens_in_flight, self._context_length)

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - self.prompt_length

    @property
    def num_uncomputed(self) -> int:
        # The last new token is never run.
        return min(self.length, max(self.max_length - 1, self.prompt_length)) - self.num_computed

    @property
    def is_ready(self) -> bool:
        """A guess needs every token before it, so one that looks likely is worth a step's wait."""
        if self.row == NO_ROW or self._awaits_verdict:
            return False
        drafter = self.drafter
        return not (drafter and self.num_tokens_in_flight and drafter.propose(self.token_ids, 1))

    @property
    def awaits_siblings(self) -> bool:
        return self._awaits_verdict and self.num_candidates > 0

    @property
    def num_forks_due(self) -> int:
        starts_search = self.num_candidates and not self.num_generated
        return (self.request.params.beam_width or 1) - 1 if starts_search else 0

    def set_up(self, encode: bool) -> RowSetup:
        self.is_set_up = True
        request = self.request
        if request.adapter is not None:  # a plan goes to every rank, and they have the weights
            request = replace(request, adapter=None)
        return RowSetup(
            row=self.row,
            request=request,
            seed=request.seed + self.index,
            token_ids=list(self.token_ids),
            stop_token_ids=self.stop_token_ids,
            blocks=list(self.blocks),
            encoder_blocks=self.encoder_blocks,
            encode=encode,
            adapter_slot=self.adapter_slot,
            num_candidates=self.num_candidates,
        )

    def guess(self, most: int) -> list[int]:
        most = min(most, self.max_length - len(self.token_ids) - 1)
        if most <= 0 or self.num_tokens_in_flight or self.prompt_logits is not None:
            return []
        return self.drafter.propose(self.token_ids, most) if self.drafter else []

    def start_span(self, length: int, num_guessed: int) -> Span:
        start, end = self.num_computed, self.num_computed + length
        score_from = score_until = start
        if self.prompt_scores is not None:
            score_from = max(start, self.prompt_scores.first_missing - 1)
            score_until = max(score_from, min(end, self.prompt_length - 1))
        returns_logits = self.prompt_logits is not None
        samples = (end == self.length and self.prompt_length <= end < self.max_length) + num_guessed
        self.num_computed = end = end + num_guessed
        self.num_spans_in_flight += 1
        self.num_tokens_in_flight += samples
        self._awaits_verdict = bool(
            num_guessed or (samples and (self.num_candidates or self.guide))
        )
        return Span(
            self.row, start, end, self.write_from, score_from, score_until, returns_logits, samples
        )

    def verify(self, choices: list[Choice], draft: list[int]) -> list[Delta]:
        """Take sampled tokens for as long as the guesses before them were right."""
        deltas = []
        for choice, guess in zip(choices, [*draft, FAILED], strict=True):
            if choice.token_id == FAILED:  # that position runs again, and fails as a span's first
                break
            deltas.append(delta := self.delta_for(choice.token_id))
            delta.scores, delta.logits = choice.scores, choice.logits
            delta.num_accepted = int(choice.token_id == guess)
            if choice.token_id is not None:
                self._append(choice.token_id)
            if delta.finish_reason or not delta.num_accepted:
                break
        self._awaits_verdict = False
        if draft:
            deltas[0].num_drafted = len(draft)
            self.num_computed = min(self.num_computed, len(self.token_ids) - 1)
        return deltas

    def assign(self, token_id: int) -> None:
        """Take the token that a search chose."""
        self._append(token_id)
        self.has_unsent_token, self._awaits_verdict = True, False

    def twin(self) -> "Sequence":
        """With the same tokens, and holding nothing."""
        twin = copy(self)
        twin.token_ids, twin.keys = list(self.token_ids), list(self.keys)
        twin.guide = self.guide and self.guide.copy()
        twin.row, twin.blocks, twin.encoder_blocks, twin.num_computed = NO_ROW, [], [], 0
        return twin

    def delta_for(self, token_id: int | None) -> Delta:
        """If this token came next; None is the end of a prompt that is only scored."""
        delta, params = self.new_delta(), self.request.params
        if token_id is not None:
            delta.token_ids.append(token_id)
        if token_id in self.stop_token_ids:
            delta.finish_reason = "stop"
            if token_id in (params.stop_token_ids or ()):
                delta.stop_reason = token_id
        elif self.request.stop_word_ids and self._completes_stop_word(token_id):
            delta.finish_reason = "stop"
        elif len(self.token_ids) + len(delta.token_ids) == self.max_length:
            delta.finish_reason = "length"
        return delta

    def new_delta(
        self, prompt_scores: TokenScores | None = None, prompt_logits: np.ndarray | None = None
    ) -> Delta:
        return Delta(
            self.request.request_id,
            self.index,
            prompt_scores=prompt_scores,
            prompt_logits=prompt_logits,
            num_cached_tokens=self.num_cached_tokens or 0,
        )

    def follow(self, guide: Guide) -> None:
        self.guide = guide.copy()
        for token_id in self.token_ids[self.prompt_length :]:  # delivered before a failover
            self.guide.advance(token_id)

    def _append(self, token_id: int) -> None:
        self.token_ids.append(token_id)
        if self.guide is not None:
            self.guide.advance(token_id)

    def _completes_stop_word(self, token_id: int | None) -> bool:
        generated = self.num_generated
        return generated >= self.request.params.min_tokens and any(
            last == token_id
            and len(stem) <= generated
            and stem == self.token_ids[len(self.token_ids) - len(stem) :]
            for *stem, last in self.request.stop_word_ids
        )


def sequences_for(request: Request, limits: Limits, lookup_tokens: int) -> list[Sequence]:
    """One per sample, or the one that a beam search starts from."""
    root, width = root_key(request), request.params.beam_width
    if width and request.params.max_tokens != 0:
        first = Sequence(request, 0, [], root, limits)
        # Enough that `width` go on, even if all the stop tokens are among the best.
        num_stops = max(width, len(first.stop_token_ids) + len(request.stop_word_ids))
        first.num_candidates = min(width + num_stops, limits.vocab_size)
        return [first]
    sequences = [Sequence(request, *sample, root, limits) for sample in request.samples.items()]
    if request.draft_token_ids or lookup_tokens:
        for sequence in sequences:
            sequence.drafter = Drafter(request, lookup_tokens, limits.vocab_size)
    return sequences
