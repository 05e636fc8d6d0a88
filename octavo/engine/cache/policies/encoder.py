"""Cross-attention over an encoder's output."""

from collections.abc import Callable

from octavo.engine.cache.tokens import Tokens


class EncoderPolicy:
    """All blocks are filled before the decoder's first position, and every position reads them."""

    def keys(self, tokens: Tokens) -> list[bytes]:
        return tokens.encoder_keys()

    def needed(self, tokens: Tokens, start: int, end: int) -> range:
        return range(tokens.num_encoder_blocks)

    def reserved(self, tokens: Tokens, start: int, end: int) -> range:
        return self.needed(tokens, start, end)

    def num_filled(self, tokens: Tokens, position: int) -> int:
        return tokens.num_encoder_blocks

    def resumable(self, is_cached: Callable[[int], bool], limit: int, rerun_from: int) -> int:
        """The encoder can run again by itself, so it never shortens the decoder's hit."""
        return limit
