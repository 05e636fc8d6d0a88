"""A completion's `logprobs`: four lists with an entry per token."""

import copy
from collections.abc import Collection, Iterable
from typing import Self

from octavo.calls.logprobs import Logprob, Position
from octavo.protocols.http.formats import JsonArray
from octavo.text.offsets import TextOffsets

_NAMES = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class LogprobColumns:
    def __init__(self, skipped_ids: Collection[int], as_token_ids: bool) -> None:
        """`skipped_ids` are the tokens that the choice's text leaves out."""
        self._as_token_ids = as_token_ids
        self._columns = [JsonArray() for _ in _NAMES]
        self._offsets = TextOffsets(skipped_ids)

    def add_prompt(self, positions: Iterable[Position], text: str) -> None:
        """A tokenizer may normalise the echoed `text`, so its tokens need not add up to it."""
        for index, position in enumerate(positions):
            offset = min(self._advance(position, text), len(text))
            self._append(position, offset, is_scored=index > 0)
        self._offsets.length = len(text)

    def add(self, positions: Iterable[Position]) -> None:
        for position in positions:
            offset = self._advance(position)
            self._append(position, offset, is_scored=True)

    def take(self) -> dict[str, JsonArray]:
        """What was added since the last call."""
        taken = dict(zip(_NAMES, self._columns, strict=True))
        self._columns = [JsonArray() for _ in _NAMES]
        return taken

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone._columns = [column.copy() for column in self._columns]
        clone._offsets = copy.copy(self._offsets)
        return clone

    def _append(self, position: Position, offset: int, is_scored: bool) -> None:
        top = {
            label(token_id, entry, self._as_token_ids): entry.finite
            for token_id, entry in position.items()
        }
        token, logprob = next(iter(top.items()))  # the actual token comes first
        row = (token, logprob, top, offset) if is_scored else (token, None, None, offset)
        for column, value in zip(self._columns, row, strict=True):
            column.append(value)

    def _advance(self, position: Position, echoed_text: str = "") -> int:
        token_id, entry = next(iter(position.items()))
        return self._offsets.advance(token_id, entry.bytes, echoed_text)


def label(token_id: int, entry: Logprob, as_token_id: bool) -> str:
    """How a reply spells a token."""
    if as_token_id or entry.decoded_token is None:
        return f"token_id:{token_id}"
    return entry.decoded_token
