"""Incremental detokenization: the pieces join to what decoding all the tokens at once gives.

tokenizers' `DecodeStream` would not do. It cannot flush the bytes that it holds, and it raises on
invalid byte-fallback sequences, which sampling can produce.
"""

from collections.abc import Collection, Sequence
from os.path import commonprefix

from octavo.text.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MAX_CONTEXT = 16


class Detokenizer:
    """A token's text depends on those before it, so a short window of them is decoded again."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        context: Sequence[int],
        skip_special: bool,
        shown_ids: Collection[int] = (),
    ) -> None:
        """`shown_ids` are special tokens that are never skipped."""
        self._tokenizer = tokenizer
        self._special_ids = tokenizer.special_ids if skip_special else set()
        self._shown_ids = shown_ids
        self._window = [each for each in context[-_MAX_CONTEXT:] if each not in self._special_ids]
        self._emitted = self._decode(self._window)  # the window's text that the caller has
        self._holds_bytes = self._emitted.endswith(_INCOMPLETE)
        self._shrink_window()

    def push(self, token_id: int) -> str:
        """The new text. Bytes are held back until their character is whole."""
        if token_id in self._special_ids and token_id not in self._shown_ids:
            return ""
        text = self._tokenizer.fixed_text(token_id)
        if text and not self._holds_bytes:  # nearly always, in today's tokenizers
            self._window = [token_id]
            self._emitted = text
            return text
        self._window.append(token_id)
        text = self._decode(self._window)
        new_text = self._emit(text.rstrip(_INCOMPLETE))
        self._holds_bytes = text.endswith(_INCOMPLETE)
        if not self._holds_bytes:
            self._shrink_window()
        return new_text

    def flush(self) -> str:
        """The bytes still held back, as replacement characters."""
        return self._emit(self._decode(self._window))

    def _emit(self, text: str) -> str:
        """The part of the window's text that has not been returned yet."""
        known = commonprefix([self._emitted, text])  # noqa: RUF071
        new_text = text[len(known) :]
        if new_text:
            self._emitted = text
        return new_text

    def _shrink_window(self) -> None:
        """Keep the shortest tail that has some text and starts on a character."""
        for size in range(1, min(len(self._window), _MAX_CONTEXT)):
            tail = self._window[-size:]
            text = self._decode(tail)
            if text and not text.startswith(_INCOMPLETE):
                self._window = tail
                self._emitted = text
                return

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids)
