"""Puts scoring jobs together again, as their requests end in any order."""

from collections.abc import Callable
from typing import Generic, TypeVar

from octavo.calls.likelihood import ScoresById, ScoringJob
from octavo.engine.request import Delta
from octavo.engine.scores import TokenScores

T = TypeVar("T")


class ScoreCollector(Generic[T]):
    def __init__(
        self,
        jobs: list[ScoringJob],
        summarize: Callable[[ScoringJob, ScoresById], T],
        on_result: Callable[[int, T], None] | None,
    ) -> None:
        owned = [(request, owner) for owner, job in enumerate(jobs) for request in job.requests]
        # Sorted, so that a shared prefix is used up before it can be evicted.
        owned.sort(key=lambda pair: (pair[0].encoder_token_ids, pair[0].prompt_token_ids))
        self.requests = [request for request, _ in owned]
        self._owners = [owner for _, owner in owned]
        self._jobs = jobs
        self._summarize = summarize
        self._on_result = on_result
        self._scores: list[dict[str, TokenScores | None]] = [{} for _ in jobs]
        self._results: dict[int, T] = {}
        for owner in range(len(jobs)):
            self._finish_if_whole(owner)  # it may have nothing to score

    def add(self, index: int, deltas: list[Delta], failure: Exception | None) -> None:
        """The whole output of one of `requests`."""
        owner = self._owners[index]
        self._scores[owner][self.requests[index].request_id] = deltas[0].prompt_scores
        self._finish_if_whole(owner)

    def results(self) -> list[T]:
        return [self._results[owner] for owner in range(len(self._jobs))]

    def _finish_if_whole(self, owner: int) -> None:
        job = self._jobs[owner]
        if len(self._scores[owner]) == len(job.requests):
            self._results[owner] = self._summarize(job, self._scores[owner])
            if self._on_result is not None:
                self._on_result(owner, self._results[owner])
