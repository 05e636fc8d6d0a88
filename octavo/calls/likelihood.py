"""Adds up what scoring requests return."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from octavo.calls.call import Update
from octavo.engine.request import Request
from octavo.engine.scores import TokenScores

ScoresById = Mapping[str, TokenScores | None]  # None for a request that failed


class Loglikelihood(NamedTuple):
    logprob: float  # of the whole continuation
    is_greedy: bool  # no token was beaten by another
    num_tokens: int


@dataclass
class Perplexity:
    """Of one text, or of a corpus. With no token to score, the two ratios are None."""

    perplexity: float | None = field(init=False)
    bits_per_byte: float | None = field(init=False)
    logprob: float
    num_tokens: int  # that were scored
    num_bytes: int | None  # of the scored tokens' text; None if it came as token ids
    # Of one text. The logprobs belong to the last `num_tokens` ids.
    token_ids: list[int] = field(default_factory=list, repr=False)
    token_logprobs: np.ndarray = field(
        default_factory=lambda: np.zeros(0, np.float32), repr=False, compare=False
    )

    def __post_init__(self) -> None:
        self.perplexity = None
        self.bits_per_byte = None
        if self.num_tokens:
            with np.errstate(over="ignore"):
                self.perplexity = float(np.exp(-self.logprob / self.num_tokens))
            if self.num_bytes:
                self.bits_per_byte = -self.logprob / math.log(2) / self.num_bytes

    @classmethod
    def of_corpus(cls, texts: Iterable["Perplexity"]) -> Self:
        """Every token weighs the same, so a long text counts for more than a short one."""
        texts = list(texts)
        sizes = [text.num_bytes for text in texts if text.num_bytes is not None]
        return cls(
            math.fsum(text.logprob for text in texts),
            sum(text.num_tokens for text in texts),
            sum(sizes) if len(sizes) == len(texts) else None,
        )

    def to_json(self) -> dict[str, float | None]:
        """JSON has no infinity or NaN, so they become null."""
        content = {}
        for name in ("perplexity", "bits_per_byte", "logprob", "num_tokens", "num_bytes"):
            value = getattr(self, name)
            is_finite = value is not None and math.isfinite(value)
            content[name] = value if is_finite else None
        return content


@dataclass(frozen=True)
class ScoringJob:
    """One pair or text, and the requests that score it."""

    token_ids: list[int]
    requests: list[Request]
    num_bytes: int | None = None

    def loglikelihood(self, scores_by_id: ScoresById) -> Loglikelihood:
        scores = self._joined(scores_by_id)
        total = float(scores.logprobs.sum(dtype=float))
        is_greedy = bool((scores.ranks == 1).all())
        return Loglikelihood(total, is_greedy, len(scores))

    def perplexity(self, scores_by_id: ScoresById) -> Perplexity:
        logprobs = self._joined(scores_by_id).logprobs[:, 0]
        total = float(logprobs.sum(dtype=float))
        return Perplexity(total, len(logprobs), self.num_bytes, self.token_ids, logprobs)

    def _joined(self, scores_by_id: ScoresById) -> TokenScores:
        parts = []
        for request in self.requests:
            scores = scores_by_id[request.request_id]
            if scores is None:
                scores = TokenScores.zeros(len(request.prompt_token_ids), 0)
                scores.logprobs.fill(np.nan)
            parts.append(scores.view(request.first_scored, len(scores), 0))
        return TokenScores.join(parts)


def prompt_scores(requests: list[Request], whole: Update) -> ScoresById:
    """From the whole output of a call that made these requests."""
    return {requests[index].request_id: delta.prompt_scores for index, delta in whole.deltas}
