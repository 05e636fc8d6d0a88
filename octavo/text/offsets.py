"""Where each token starts in a text."""

import codecs
from collections.abc import Collection


class TextOffsets:
    """Counts characters as tokens arrive. The tokens of one character share an offset."""

    def __init__(self, skipped_ids: Collection[int]) -> None:
        """`skipped_ids` are the tokens that decoding leaves out of the text."""
        self.length = 0  # of the text so far
        self._skipped_ids = skipped_ids
        self._incomplete_character = b""

    def advance(self, token_id: int, token_bytes: bytes | None, known_text: str = "") -> int:
        """The token's offset. A skipped token still counts if `known_text` spells it there."""
        offset = self.length
        if token_bytes is None:
            return offset
        data = self._incomplete_character + token_bytes
        text, num_decoded = codecs.utf_8_decode(data, "replace", False)
        self._incomplete_character = data[num_decoded:]
        if token_id not in self._skipped_ids or known_text.startswith(text, offset):
            self.length += len(text)
        return offset
