"""What scoring returns."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np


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
        self.perplexity = self.bits_per_byte = None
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
        names = ("perplexity", "bits_per_byte", "logprob", "num_tokens", "num_bytes")
        values = {name: getattr(self, name) for name in names}
        return {k: v if v is not None and math.isfinite(v) else None for k, v in values.items()}
