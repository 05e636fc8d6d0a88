"""One sample of a request, from arrival to its last token."""

import numpy as np

from octavo.engine.limits import Limits
from octavo.engine.request import Delta, Request
from octavo.engine.scheduling.prompt_scores import PromptScores
from octavo.engine.step import Span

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
        self.root_key = root_key
        self.keys: list[bytes] = []
        self.num_cached_tokens: int | None = None  # as found at the first admission
        self.finished = False

        # The samples of a request share a prompt, so only the first reports on it.
        self.owes_prompt = index == 0 and not output
        # Held only while the spans that fill them are being planned.
        self.prompt_scores: PromptScores | None = None
        self.prompt_logits: np.ndarray | None = None

        self.num_spans_in_flight = 0
        self.num_tokens_in_flight = 0  # sampled on the device, not yet known here

        # What it holds while it runs.
        self.row = NO_ROW
        self.blocks: list[int] = []
        self.encoder_blocks: list[int] = []
        self.num_computed = 0  # counted when planned, not when retired
        self.write_from = 0
        self.num_published = 0

    @property
    def length(self) -> int:
        """In positions. The last token of a prompt that is only scored may have none."""
        return min(len(self.token_ids) + self.num_tokens_in_flight, self._context_length)

    @property
    def num_uncomputed(self) -> int:
        # The last new token is never run.
        return min(self.length, max(self.max_length - 1, self.prompt_length)) - self.num_computed

    def next_span(self, length: int) -> Span:
        start, end = self.num_computed, self.num_computed + length
        score_from = score_until = start
        if self.prompt_scores is not None:
            score_from = max(start, self.prompt_scores.first_missing - 1)
            score_until = max(score_from, min(end, self.prompt_length - 1))
        returns_logits = self.prompt_logits is not None
        samples = end == self.length and self.prompt_length <= end < self.max_length
        return Span(
            self.row, start, end, self.write_from, score_from, score_until, returns_logits, samples
        )

    def advance(self, token_id: int | None) -> Delta:
        """Take a sampled token, or None at the end of a prompt that is only scored."""
        delta = self.new_delta()
        if token_id is not None:
            self.token_ids.append(token_id)
            delta.token_ids.append(token_id)
        if token_id in self.stop_token_ids:
            delta.finish_reason = "stop"
            if token_id in (self.request.params.stop_token_ids or ()):
                delta.stop_reason = token_id
        elif len(self.token_ids) == self.max_length:
            delta.finish_reason = "length"
        return delta

    def new_delta(self) -> Delta:
        return Delta(
            self.request.request_id, self.index, num_cached_tokens=self.num_cached_tokens or 0
        )
