"""Logprobs as users read them. Every protocol gets ids, ranks, bytes and text from here."""

import builtins
import codecs
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any, Self, overload

import numpy as np

from octavo.engine.scores import TokenScores
from octavo.text.tokenizer import Tokenizer

MAX_PENDING_TOKENS = 3  # a character has at most four bytes
LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks


class Logprob(float):
    """A float, so that code which sums entries and code which reads `.logprob` both work."""

    __slots__ = ("bytes", "decoded_token", "rank")
    rank: int | None
    decoded_token: str | None
    bytes: builtins.bytes | None

    def __new__(
        cls,
        logprob: float,
        rank: int | None = None,
        decoded_token: str | None = None,
        bytes: builtins.bytes | None = None,
    ) -> Self:
        self = super().__new__(cls, logprob)
        self.rank = rank
        self.decoded_token = decoded_token
        self.bytes = bytes
        return self

    @property
    def logprob(self) -> float:
        return float(self)

    @property
    def finite(self) -> float:
        """For JSON, which has no infinity."""
        return max(float(self), LOWEST_LOGPROB)

    def __repr__(self) -> str:
        details = f"rank={self.rank}, decoded_token={self.decoded_token!r}"
        return f"Logprob(logprob={self.logprob}, {details})"

    def __str__(self) -> str:
        return str(self.logprob)


Position = dict[int, Logprob]


class Logprobs(Sequence[Position | None]):
    """Per position, token id to `Logprob`, the actual token first. Built from `arrays` when read.

    Row i of `arrays` is about `token_ids[start + i]`. The very first token has no logprob, and
    neither has a virtual one.
    """

    def __init__(
        self, arrays: TokenScores, token_ids: Sequence[int], start: int, tokenizer: Tokenizer | None
    ) -> None:
        self.arrays = arrays
        self._token_ids = token_ids
        self._start = start
        self._tokenizer = tokenizer

    def __len__(self) -> int:
        return len(self.arrays)

    @overload
    def __getitem__(self, index: int) -> Position | None: ...
    @overload
    def __getitem__(self, index: slice) -> list[Position | None]: ...
    def __getitem__(self, index: int | slice) -> Position | list[Position | None] | None:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        index = range(len(self))[index]  # checks it, and resolves a negative one
        has_logprob = self._start + index > 0 and self.arrays.token_ids[index, 0] >= 0
        return self._position(index) if has_logprob else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # copies and pickles leave the tokenizer behind

    def to_json(self) -> list[dict[str, Any] | None]:
        """Plain values, in the shape of vLLM's `prompt_logprobs`."""
        return list(map(position_as_json, self))

    def entries(self) -> Iterator[Position]:
        """Like `iter(self)`, but the very first token gets an entry too, for its text."""
        return map(self._position, range(len(self)))

    def _position(self, index: int) -> Position:
        token_ids = self.arrays.token_ids[index].tolist()
        if self._start + index == 0:
            token_ids = [self._token_ids[0]]
        ranks = [int(self.arrays.ranks[index]), *range(1, len(token_ids))]
        logprobs = self.arrays.logprobs[index].tolist()
        position: Position = {}
        for token_id, logprob, rank in zip(token_ids, logprobs, ranks, strict=False):
            position.setdefault(token_id, Logprob(logprob, rank))  # the actual one may come twice
        if self._tokenizer is not None:
            end = self._start + index
            starts_text = end <= self._num_leading_special
            _spell(position, self._tokenizer, self._token_ids, end, starts_text)
        return position

    @cached_property
    def _num_leading_special(self) -> int:
        assert self._tokenizer is not None
        is_special = self._tokenizer.special_ids.__contains__
        return sum(1 for _ in takewhile(is_special, self._token_ids))


def score_columns(scores: TokenScores) -> dict[str, np.ndarray]:
    """Arrays with a row per position, for formats that have columns. No value is infinite."""
    logprobs = np.maximum(scores.logprobs, LOWEST_LOGPROB)
    columns = {"logprobs": logprobs[:, 0], "ranks": scores.ranks}
    if scores.top_k:
        columns["top_token_ids"] = scores.token_ids[:, 1:]
        columns["top_logprobs"] = logprobs[:, 1:]
    return columns


def position_as_json(position: Position | None) -> dict[str, Any] | None:
    if position is None:
        return None
    return {
        str(token_id): {
            "logprob": entry.finite,
            "rank": entry.rank,
            "decoded_token": entry.decoded_token,
        }
        for token_id, entry in position.items()
    }


def _spell(
    position: Position, tokenizer: Tokenizer, token_ids: Sequence[int], end: int, first: bool
) -> None:
    """Give each entry the text that it would add after `token_ids[:end]`; no two the same."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    for token_id in token_ids[max(end - MAX_PENDING_TOKENS, 0) : end]:
        decoder.decode(tokenizer.token_bytes(token_id, first=False))
    pending, _ = decoder.getstate()  # the start of a character that is not whole yet

    taken = set()
    for token_id, entry in position.items():
        entry.bytes = tokenizer.token_bytes(token_id, first=first)
        text = _text(pending, entry.bytes)
        entry.decoded_token = f"token_id:{token_id}" if text in taken else text
        taken.add(text)


def _text(pending: bytes, own: bytes) -> str:
    for candidate in (pending + own, own):
        try:
            return candidate.decode()
        except UnicodeDecodeError:
            pass
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in own)  # OpenAI's spelling
