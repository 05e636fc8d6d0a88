"""Beam search, as transformers ranks it. The scheduler only forks the sequences that it names."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from octavo.engine.request import Delta
from octavo.engine.scheduling.results import Choice
from octavo.engine.scheduling.sequence import Sequence
from octavo.engine.scheduling.stop_rule import Ending
from octavo.engine.scores import TokenScores
from octavo.engine.step import Candidates

_NOT_TEXT = b"\xff"  # in no UTF-8 text


class Path(NamedTuple):
    """A beam's output, as its last token and the path before it."""

    before: "Path | None"
    choice: Choice
    length: int
    score: np.float32  # summed in float32, so that near ties fall as they do in transformers


class _Finished(NamedTuple):
    score: float  # divided by the length penalty
    path: Path
    ending: Ending


class BeamSearch:
    def __init__(self, root: Sequence) -> None:
        self.prompt_delta = root.new_delta()  # what is reported about the prompt, once it has run
        self.request = root.request
        self.first_guide = None if root.guide is None else root.guide.copy()  # to begin again
        self._params = root.request.params
        self._width = self._params.beam_width or 1
        self._max_length = root.stop_rule.max_length - root.tokens.prompt_length
        self._stops = [stop.encode(errors="surrogatepass") for stop in self._params.stop or ()]
        self._paths: dict[Sequence, Path | None] = {root: None}
        self._reports: dict[Sequence, Choice] = {}
        self._finished: list[_Finished] = []  # best first
        self._successors: list[Path] = []

    def report(self, beam: Sequence, choice: Choice) -> list[tuple[Sequence, int]] | None:
        """The next beams, as parent and token: None until all have reported, and [] at the end."""
        self._reports[beam] = choice
        if len(self._reports) < len(self._paths):
            return None
        successors: list[tuple[Sequence, Path]] = []
        for place, (parent, path) in enumerate(self._ranked()):
            if len(successors) == self._width:
                break
            ending = self._ending(parent, path)
            if ending is None:
                successors.append((parent, path))
            elif place < self._width:
                self._finished.append(_Finished(self._normalised(path, path.length), path, ending))
            elif path.length == self._max_length:
                break
        self._finished.sort(key=lambda finished: -finished.score)
        del self._finished[self._width :]
        self._reports.clear()
        self._successors = [path for _, path in successors]
        if not successors or self._is_settled(self._successors[0]):
            return []
        return [(parent, _token(path)) for parent, path in successors]

    def continue_with(self, beams: list[Sequence]) -> None:
        """The sequences that carry what `report` returned, in its order."""
        self._paths = dict(zip(beams, self._successors, strict=True))

    def deltas(self) -> Iterator[Delta]:
        """The best `n`, a token at a time."""
        for index in range(self._params.n):
            deltas = self._deltas_of(index)
            deltas[0].num_cached_tokens = self.prompt_delta.num_cached_tokens
            if index == 0:
                deltas[0].prompt_scores = self.prompt_delta.prompt_scores
                deltas[0].prompt_logits = self.prompt_delta.prompt_logits
            yield from deltas

    def _deltas_of(self, index: int) -> list[Delta]:
        request_id = self.prompt_delta.request_id
        if index >= len(self._finished):  # bans left fewer beams than were asked for
            return [Delta(request_id, index, finish_reason="length")]
        _, path, ending = self._finished[index]
        deltas = [
            Delta(request_id, index, [_token(step)], step.choice.scores, step.choice.logits)
            for step in _steps(path)
        ]
        deltas.reverse()
        deltas[-1].finish_reason, deltas[-1].stop_reason = ending
        return deltas

    def _ranked(self) -> Iterator[tuple[Sequence, Path]]:
        """Every beam with each of its candidates, best first."""
        beams = list(self._paths.items())
        # [beams, candidates]
        scores = np.stack([_candidates(self._reports[beam]).scores for beam in self._paths])
        scores_so_far = [path.score if path else 0 for path in self._paths.values()]
        scores += np.array(scores_so_far, np.float32)[:, None]
        for cell in np.argsort(-scores, axis=None, kind="stable").tolist():
            row, column = divmod(cell, scores.shape[1])
            if scores[row, column] == -np.inf:
                return
            beam, before = beams[row]
            choice = _with_candidate(self._reports[beam], column)
            length = before.length + 1 if before else 1
            yield beam, Path(before, choice, length, scores[row, column])

    def _ending(self, parent: Sequence, path: Path) -> Ending | None:
        ending = parent.stop_rule.ending(parent.tokens, _token(path))
        if ending is None and self._completes_stop_string(parent, path):
            return Ending("length")  # the text is searched again outside, and names the stop
        return ending

    def _completes_stop_string(self, parent: Sequence, path: Path) -> bool:
        pieces = parent.request.stop_pieces
        if _token(path) not in pieces or path.length <= self._params.min_tokens:
            return False
        newest = pieces[_token(path)]
        longest_stop = max(map(len, self._stops))
        text = b""
        for step in _steps(path):
            text = pieces.get(_token(step), _NOT_TEXT) + text
            if text.startswith(_NOT_TEXT) or len(text) - len(newest) >= longest_stop:
                break
        # Only a match that ends in the newest token counts.
        return any(stop in text[1 - len(newest) - len(stop) :] for stop in self._stops)

    def _is_settled(self, best: Path) -> bool:
        """Whether the best running beam is not expected to beat the worst finished one."""
        if len(self._finished) < self._width:
            return False
        early_stopping = self._params.early_stopping
        if early_stopping is True:
            return True
        gains_by_length = early_stopping == "never" and self._params.length_penalty > 0
        best_length = self._max_length if gains_by_length else best.length
        return self._normalised(best, best_length) <= self._finished[-1].score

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
        scores.token_ids[0, 0] = token_id
        scores.logprobs[0, 0] = logprob
        scores.ranks[0] = rank
    return Choice(int(token_id), scores, choice.logits)
