"""Proposes a sequence's next tokens. A wrong draft costs time, and never changes the output."""

from collections.abc import Iterable
from itertools import takewhile

from octavo.engine.request import Request

_MATCH_LENGTHS = (4, 3, 2)
_REJOINED_TOKENS = 16  # from a draft that has been wrong once


class Drafter:
    """Follows the caller's draft. Off it, finds the latest tokens in the draft or the context."""

    def __init__(self, request: Request, lookup_tokens: int, vocab_size: int) -> None:
        self._prompt_length = len(request.prompt_token_ids)
        self._lookup_tokens = lookup_tokens
        self._vocab_size = vocab_size
        # One character per token, because Python searches strings quickly.
        self._draft = _as_text(request.draft_token_ids)
        self._source = _as_text(request.encoder_token_ids)
        self._history = ""

    def propose(self, token_ids: list[int], most: int) -> list[int]:
        self._history += _as_text(token_ids[len(self._history) :])
        output = self._history[self._prompt_length :]
        if len(output) < len(self._draft) and self._draft.startswith(output):
            proposal = self._draft[len(output) :]
        else:
            proposal = (
                self._continuation(self._draft, _REJOINED_TOKENS)
                or self._continuation(self._source, self._lookup_tokens)
                or self._continuation(self._history, self._lookup_tokens)
            )
        # Ids beyond the vocabulary are a prompt table's virtual tokens, which are never sampled.
        proposed_ids = map(ord, proposal[:most])
        return list(takewhile(lambda token_id: token_id < self._vocab_size, proposed_ids))

    def _continuation(self, text: str, count: int) -> str:
        """Up to `count` tokens that follow the longest match of the latest tokens in `text`."""
        if count == 0:
            return ""
        for length in _MATCH_LENGTHS:
            if len(self._history) < length:
                continue
            start = text.find(self._history[-length:], 0, len(text) - 1)
            if start >= 0:
                return text[start + length : start + length + count]
        return ""


def _as_text(token_ids: Iterable[int]) -> str:
    return "".join(map(chr, token_ids))
