"""Text from tokens, one token at a time, such that the pieces join to the text of them all."""

from collections.abc import Sequence
from os.path import commonprefix

from octavo.text.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MAX_CONTEXT = 16


class Detokenizer:
    """A token's text depends on those before it, so a short window of them is decoded again."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int], skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._window = list(context[-_MAX_CONTEXT:])
        self._shown = self._decode(self._window)
        self._shrink()

    def push(self, token_id: int) -> str:
        """The new text. Bytes are held back until their character is whole."""
        if self._skip_special and token_id in self._tokenizer.special_ids:
            return ""
        self._window.append(token_id)
        text = self._decode(self._window)
        new = self._show(text.rstrip(_INCOMPLETE))
        if not text.endswith(_INCOMPLETE):
            self._shrink()
        return new

    def flush(self) -> str:
        """The bytes still held back, which will now never be whole."""
        return self._show(self._decode(self._window))

    def _show(self, text: str) -> str:
        new = text[len(commonprefix([self._shown, text])) :]  # noqa: RUF071
        if new:
            self._shown = text
        return new

    def _shrink(self) -> None:
        """Keep the shortest tail that has some text and starts on a character."""
        for size in range(1, min(len(self._window), _MAX_CONTEXT)):
            text = self._decode(self._window[-size:])
            if text and not text.startswith(_INCOMPLETE):
                self._window, self._shown = self._window[-size:], text
                return

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, self._skip_special)
