"""The scores, logits or pooled output of a prompt, while its spans fill them."""

import numpy as np

from octavo.engine.cache.prefix_cache import PrefixCache
from octavo.engine.cache.prompt_scores import PromptScores
from octavo.engine.cache.tokens import Tokens
from octavo.engine.limits import Limits
from octavo.engine.request import Request
from octavo.engine.scheduling.results import ResultReader
from octavo.engine.scores import TokenScores
from octavo.engine.step import Span


class PromptScoring:
    """Each admission begins it anew, with whatever the prefix cache holds by then."""

    def __init__(self, request: Request, limits: Limits) -> None:
        self.scores: PromptScores | None = None
        self.logits: np.ndarray | None = None  # [prompt tokens, vocab]
        self._readout = request.readout
        self._pooled: list[np.ndarray] = []
        self._top_k = request.params.prompt_logprobs
        self._wants_logits = request.params.return_prompt_logits
        self._length = len(request.prompt_token_ids)
        self._first_block = request.first_scored // limits.block_size
        self._limits = limits
        self._cached: list[TokenScores] = []
        self._partial: TokenScores | None = None  # the beginning of the block after those

    @property
    def num_reusable(self) -> int:
        """The leading tokens for which nothing is left to report."""
        if self._wants_logits:  # they are too large to cache
            return 0
        if self._readout is not None:  # and so are hidden states
            return self._readout.start
        num_blocks = self._first_block + len(self._cached)
        return num_blocks * self._limits.block_size + len(self._partial or ())

    @property
    def rerun_from(self) -> int:
        """The first unscored token gets its score from the position before it."""
        return self.num_reusable if self._readout is not None else max(self.num_reusable - 1, 0)

    @property
    def pooled(self) -> np.ndarray | None:
        if self._readout is None:
            return None
        rows = np.concatenate(self._pooled)
        return rows if self._readout.per_token else rows[0]

    def look_up(self, prefixes: PrefixCache, tokens: Tokens) -> None:
        if self._top_k is not None:
            self._cached = prefixes.scores(tokens, self._first_block, self._top_k)
            next_block = self._first_block + len(self._cached)
            self._partial = prefixes.partial_scores(tokens, next_block, self._top_k)

    def begin(self) -> None:
        """Make room for the results. That waits for admission, because they can be large."""
        self._pooled = []
        if self._top_k is not None:
            self.scores = PromptScores(
                self._first_block,
                self._cached,
                self._partial,
                self._length,
                self._top_k,
                self._limits.block_size,
            )
        if self._wants_logits:
            self.logits = np.empty((self._length, self._limits.vocab_size), np.float32)

    def scoring_positions(self, start: int, end: int) -> tuple[int, int]:
        """Those of a span that yield a missing score. Position i scores token i + 1."""
        if self.scores is None:
            return start, start
        first = max(start, self.scores.first_missing - 1)
        return first, max(first, min(end, self._length - 1))

    def read(self, span: Span, reader: ResultReader) -> None:
        num_scored = span.score_until - span.score_from
        if self.scores is not None:
            self.scores.copy_partial()
        if self.scores is not None and num_scored:
            scores = reader.prompt_scores(num_scored, self.scores.top_k)
            self.scores.write(span.score_from + 1, scores)
        if self.logits is not None:
            self.logits[span.start : span.end] = reader.rows("prompt_logits", span.end - span.start)

        readout = self._readout
        if readout is not None and readout.per_token:
            self._pooled.append(reader.rows("per_token", span.end - span.start))
        elif readout is not None and span.start < readout.end <= span.end:
            self._pooled.append(reader.rows("pooled", 1))
