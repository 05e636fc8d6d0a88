"""Deals a step's result out to its spans."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scores import TokenScores
from octavo.engine.step import Candidates, StepResult


class Choice(NamedTuple):
    """A sampled token, with what its request wants to know about it."""

    token_id: int | None
    scores: TokenScores | None = None
    logits: np.ndarray | None = None
    candidates: Candidates | None = None


NO_CHOICE = Choice(None)


class ResultReader:
    """Every span must read its share, in the order of the plan."""

    def __init__(self, result: StepResult) -> None:
        self._result = result
        self._num_read: Counter[str] = Counter()

    def choice(self, token_id: int, params: SamplingParams, num_candidates: int) -> Choice:
        scores = logits = candidates = None
        if params.logprobs is not None:
            assert self._result.scores is not None
            scores = self._result.scores.view(*self._next_rows("scores", 1), params.logprobs)
        if params.return_logits:
            assert self._result.logits is not None
            logits = self._result.logits[slice(*self._next_rows("logits", 1))]
        if num_candidates:
            assert self._result.candidates is not None
            row, _ = self._next_rows("candidates", 1)
            candidates = Candidates(
                *(each[row, :num_candidates] for each in self._result.candidates)
            )
        return Choice(token_id, scores, logits, candidates)

    def prompt_scores(self, count: int, top_k: int) -> TokenScores:
        assert self._result.prompt_scores is not None
        return self._result.prompt_scores.view(*self._next_rows("prompt_scores", count), top_k)

    def prompt_logits(self, count: int) -> np.ndarray:
        assert self._result.prompt_logits is not None
        return self._result.prompt_logits[slice(*self._next_rows("prompt_logits", count))]

    def _next_rows(self, array: str, count: int) -> tuple[int, int]:
        self._num_read[array] += count
        return self._num_read[array] - count, self._num_read[array]
