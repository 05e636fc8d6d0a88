"""Splits a step's result among its spans."""

from collections import Counter
from typing import Literal, NamedTuple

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
        scores = None
        logits = None
        candidates = None
        if params.logprobs is not None:
            assert self._result.scores is not None
            row = self._take_rows("scores", 1)
            scores = self._result.scores.view(row, row + 1, params.logprobs)
        if params.return_logits:
            assert self._result.logits is not None
            row = self._take_rows("logits", 1)
            logits = self._result.logits[row : row + 1]
        if num_candidates:
            assert self._result.candidates is not None
            row = self._take_rows("candidates", 1)
            fields = [array[row, :num_candidates] for array in self._result.candidates]
            candidates = Candidates(*fields)
        return Choice(token_id, scores, logits, candidates)

    def drafts(self, count: int) -> list[int]:
        assert self._result.drafts is not None
        first = self._take_rows("drafts", count)
        token_ids: list[int] = self._result.drafts[first : first + count].tolist()
        return token_ids

    def prompt_scores(self, count: int, top_k: int) -> TokenScores:
        assert self._result.prompt_scores is not None
        first = self._take_rows("prompt_scores", count)
        return self._result.prompt_scores.view(first, first + count, top_k)

    def rows(self, name: Literal["prompt_logits", "pooled", "per_token"], count: int) -> np.ndarray:
        array: np.ndarray = getattr(self._result, name)
        first = self._take_rows(name, count)
        return array[first : first + count]

    def _take_rows(self, array: str, count: int) -> int:
        """Returns the first of them."""
        first = self._num_read[array]
        self._num_read[array] = first + count
        return first
