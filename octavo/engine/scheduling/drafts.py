"""Guesses at a sequence's next tokens. A wrong guess costs time, and never changes the output."""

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
            guess = self._draft[len(output) :]
        else:
            guess = (
                self._continuation(self._draft, _REJOINED_TOKENS)
                or self._continuation(self._source, self._lookup_tokens)
                or self._continuation(self._history, self._lookup_tokens)
            )
        return list(takewhile(self._vocab_size.__gt__, map(ord, guess[:most])))  # none virtual

    def _continuation(self, text: str, count: int) -> str:
        for length in _MATCH_LENGTHS if count else ():
            ending = self._history[-length:]
            if len(ending) == length and (start := text.find(ending, 0, len(text) - 1)) >= 0:
                return text[start + length : start + length + count]
        return ""


def _as_text(token_ids: Iterable[int]) -> str:
    return "".join(map(chr, token_ids))
