"""Beam search, as transformers ranks it. The scheduler only forks the sequences that it names."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from octavo.engine.request import Delta
from octavo.engine.scheduling.results import Choice
from octavo.engine.scheduling.sequence import Sequence
from octavo.engine.scores import TokenScores
from octavo.engine.step import Candidates

_NEVER = b"\xff"  # in no UTF-8 text


class Path(NamedTuple):
    """A beam's output, as its last token and the path before it."""

    before: "Path | None"
    choice: Choice
    length: int
    score: np.float32  # summed in float32, so that near ties fall as they do in transformers


class _Finished(NamedTuple):
    score: float  # over the length penalty
    path: Path
    last: Delta


class BeamSearch:
    def __init__(self, root: Sequence) -> None:
        self._params = params = root.request.params
        self._width = params.beam_width or 1
        self._max_length = root.max_length - root.prompt_length
        self._stops = [stop.encode(errors="surrogatepass") for stop in params.stop or ()]
        self._paths: dict[Sequence, Path | None] = {root: None}
        self._reports: dict[Sequence, Choice] = {}
        self._finished: list[_Finished] = []  # best first
        self._successors: list[Path] = []
        self.about_prompt = root.new_delta()

    def report(self, beam: Sequence, choice: Choice) -> list[tuple[Sequence, int]] | None:
        """Once every beam has reported: the next beams, as parent and token, or none at the end."""
        self._reports[beam] = choice
        if len(self._reports) < len(self._paths):
            return None
        successors: list[tuple[Sequence, Path]] = []
        for place, (parent, path) in enumerate(self._ranked()):
            if len(successors) == self._width:
                break
            if (last := self._ending(parent, path)) is None:
                successors.append((parent, path))
            elif place < self._width:
                self._finished.append(_Finished(self._normalised(path, path.length), path, last))
            elif path.length == self._max_length:
                break
        self._finished = sorted(self._finished, key=lambda each: -each.score)[: self._width]
        self._reports.clear()
        if not successors or self._is_settled(successors[0][1]):
            return []
        self._successors = [path for _, path in successors]
        return [(parent, _token(path)) for parent, path in successors]

    def go_on_with(self, beams: list[Sequence]) -> None:
        """The sequences that carry what `report` returned, in its order."""
        self._paths = dict(zip(beams, self._successors, strict=True))

    def deltas(self) -> Iterator[Delta]:
        """The best `n`, a token at a time. Bans may leave fewer, and then the rest are empty."""
        prompt = self.about_prompt
        for index in range(self._params.n):
            deltas = [Delta(prompt.request_id, index, finish_reason="length")]
            if index < len(self._finished):
                _, path, last = self._finished[index]
                deltas = [
                    Delta(
                        prompt.request_id,
                        index,
                        [_token(step)],
                        step.choice.scores,
                        step.choice.logits,
                    )
                    for step in reversed(list(_steps(path)))
                ]
                deltas[-1].finish_reason, deltas[-1].stop_reason = (
                    last.finish_reason,
                    last.stop_reason,
                )
            deltas[0].num_cached_tokens = prompt.num_cached_tokens
            if index == 0:
                deltas[0].prompt_scores = prompt.prompt_scores
                deltas[0].prompt_logits = prompt.prompt_logits
            yield from deltas

    def _ranked(self) -> Iterator[tuple[Sequence, Path]]:
        beams = list(self._paths.items())
        offers = [_candidates(self._reports[beam]) for beam, _ in beams]
        scores = np.stack([offer.scores for offer in offers])  # [beams, candidates]
        scores += np.array([path.score if path else 0 for _, path in beams], np.float32)[:, None]
        for cell in np.argsort(-scores, axis=None, kind="stable").tolist():
            row, column = divmod(cell, scores.shape[1])
            if scores[row, column] == -np.inf:
                return
            beam, before = beams[row]
            choice = _with_candidate(self._reports[beam], column)
            yield (
                beam,
                Path(before, choice, before.length + 1 if before else 1, scores[row, column]),
            )

    def _ending(self, parent: Sequence, path: Path) -> Delta | None:
        delta = parent.delta_for(_token(path))
        if delta.finish_reason is None and self._completes_stop_string(parent, path):
            delta.finish_reason = "length"  # the text is searched again outside, and names the stop
        return delta if delta.finish_reason else None

    def _completes_stop_string(self, parent: Sequence, path: Path) -> bool:
        pieces = parent.request.stop_pieces
        if _token(path) not in pieces or path.length <= self._params.min_tokens:
            return False
        newest, text = pieces[_token(path)], b""
        for step in _steps(path):
            text = pieces.get(_token(step), _NEVER) + text
            if text.startswith(_NEVER) or len(text) - len(newest) >= max(map(len, self._stops)):
                break
        return any(stop in text[1 - len(newest) - len(stop) :] for stop in self._stops)

    def _is_settled(self, best: Path) -> bool:
        if len(self._finished) < self._width:
            return False
        early = self._params.early_stopping
        hopeful = early == "never" and self._params.length_penalty > 0
        reach = self._normalised(best, self._max_length if hopeful else best.length)
        return early is True or reach <= self._finished[-1].score

    def _normalised(self, path: Path, length: int) -> float:
        return float(path.score / np.float32(length**self._params.length_penalty))


def _steps(path: Path | None) -> Iterator[Path]:
    """Last first."""
    while path is not None:
        yield path
        path = path.before


def _token(path: Path) -> int:
    assert path.choice.token_id is not None
    return path.choice.token_id


def _candidates(choice: Choice) -> Candidates:
    assert choice.candidates is not None
    return choice.candidates


def _with_candidate(choice: Choice, column: int) -> Choice:
    """The position's alternatives and logits are the same whichever candidate is taken."""
    token_id, _, logprob, rank = (array[column] for array in _candidates(choice))
    scores = None
    if choice.scores is not None:
        scores = TokenScores.join([choice.scores])  # a copy
        scores.token_ids[0, 0], scores.logprobs[0, 0], scores.ranks[0] = token_id, logprob, rank
    return Choice(int(token_id), scores, choice.logits)
