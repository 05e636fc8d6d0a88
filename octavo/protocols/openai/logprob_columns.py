"""A completion's `logprobs`: four lists with an entry per token."""

import codecs
import copy
from collections.abc import Collection, Iterable
from typing import Self

from octavo.calls.logprobs import Logprob, Position
from octavo.protocols.http.formats import JsonArray

_NAMES = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class LogprobColumns:
    def __init__(self, skipped_ids: Collection[int], as_token_ids: bool) -> None:
        """`skipped_ids` are the tokens that the choice's text leaves out."""
        self._skipped_ids = skipped_ids
        self._as_token_ids = as_token_ids
        self._columns = [JsonArray() for _ in _NAMES]
        self._offset = 0
        self._unfinished_character = b""

    def add_prompt(self, positions: Iterable[Position], text: str) -> None:
        for index, position in enumerate(positions):
            offset = min(self._advance(position, text), len(text))
            self._append(position, offset, is_scored=index > 0)
        self._offset = len(text)  # a tokenizer may have normalised the prompt's text

    def add(self, positions: Iterable[Position]) -> None:
        for position in positions:
            self._append(position, self._advance(position, ""), is_scored=True)

    def take(self) -> dict[str, JsonArray]:
        """What was added since the last time."""
        taken = dict(zip(_NAMES, self._columns, strict=True))
        self._columns = [JsonArray() for _ in _NAMES]
        return taken

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone._columns = [column.copy() for column in self._columns]
        return clone

    def _append(self, position: Position, offset: int, is_scored: bool) -> None:
        top = {
            label(token_id, entry, self._as_token_ids): entry.finite
            for token_id, entry in position.items()
        }
        token, logprob = next(iter(top.items()))
        row = (token, logprob, top, offset) if is_scored else (token, None, None, offset)
        for column, value in zip(self._columns, row, strict=True):
            column.append(value)

    def _advance(self, position: Position, echoed: str) -> int:
        """Where the token starts in the choice's text. The tokens of a character share a place."""
        offset = self._offset
        token_id, entry = next(iter(position.items()))
        if entry.bytes is not None:
            data = self._unfinished_character + entry.bytes
            text, num_used = codecs.utf_8_decode(data, "replace", False)
            self._unfinished_character = data[num_used:]
            if token_id not in self._skipped_ids or echoed.startswith(text, offset):
                self._offset += len(text)
        return offset


def label(token_id: int, entry: Logprob, as_token_id: bool) -> str:
    if as_token_id or entry.decoded_token is None:
        return f"token_id:{token_id}"
    return entry.decoded_token
