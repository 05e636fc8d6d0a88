"""Text to token ids and back, through transformers' tokenizers and chat templates."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError, InvalidRequestError
from octavo.engine.loading.files import ModelFiles

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")
_SHORT_DECODE = 1024
_LONG_TEXT = 2**19
_TOKENS_AT_A_CUT = 256  # far more than cutting a text inside a word can add
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level vocabularies spell printable bytes as themselves, and the rest from U+0100 upward.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(b for b in range(0x100) if b not in _PRINTABLE)
}


class Tokenizer:
    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained  # transformers' own object
        self._backend = pretrained.backend_tokenizer
        self._backend.no_truncation()  # tokenizer.json may ask for both; transformers does neither
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self._added = {token_id: token.content for token_id, token in added.items()}
        self.special_ids = {token_id for token_id, token in added.items() if token.special}
        self.added_ids = {text: token_id for token_id, text in self._added.items()}
        self._byte_level = "ByteLevel" in repr(self._backend.decoder)
        self.spells_any_byte = self._byte_level or "ByteFallback" in repr(self._backend.decoder)

    def encode(
        self, text: str, *, add_special_tokens: bool = True, param: str = "prompt"
    ) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(
                param, f"has a lone surrogate at character {error.start}"
            ) from None
        if len(text) > _LONG_TEXT:  # offsets and spellings would double the time and hold the GIL
            batch = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
            return list(batch[0].ids)
        token_ids: list[int] = self.pretrained.encode(
            text, add_special_tokens=add_special_tokens, verbose=False
        )
        return token_ids

    def least_tokens(self, text: str, limit: int, param: str) -> int:
        """A lower bound from a text's start. It passes `limit` for one that is far too long."""
        size = 2**15 + 8 * limit
        if len(text) <= 2 * size:
            return 0
        start = self.encode(text[:size], add_special_tokens=False, param=param)
        return len(start) - _TOKENS_AT_A_CUT

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """Ids that the model has and the tokenizer lacks have no text."""
        if len(token_ids) > _SHORT_DECODE:  # only the call for batches lets other threads run
            return str(self._backend.decode_batch([token_ids], skip_special_tokens)[0])
        text: str = self._backend.decode(token_ids, skip_special_tokens)
        return text

    def token_bytes(self, token_id: int, *, first: bool) -> bytes:
        """What a token adds to the text. Some tokenizers drop the space before the first word."""
        if token_id in self._added:
            return str(self._added[token_id]).encode()
        piece = self._backend.id_to_token(token_id) or ""
        if self._byte_level and set(piece) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        before = [] if first else self._some_word
        return self.decode([*before, token_id])[len(self.decode(before)) :].encode()

    @cached_property
    def pieces(self) -> dict[int, bytes]:
        """The bytes of every ordinary token, in the middle of a text."""
        ordinary = set(range(self._backend.get_vocab_size())) - self.special_ids
        return {token_id: self.token_bytes(token_id, first=False) for token_id in ordinary}

    def as_json(self) -> str:
        text: str = self._backend.to_str()
        return text

    @cached_property
    def _some_word(self) -> list[int]:
        return self.encode("a", add_special_tokens=False)


def load_tokenizer(config: EngineConfig) -> Tokenizer | None:
    if config.skip_tokenizer_init:
        return None
    from transformers import AutoTokenizer

    name = config.tokenizer or config.model
    files = ModelFiles(name, None if config.tokenizer else config.revision)
    if config.tokenizer is None:
        files.config()  # if the model itself is missing, say that
    # Without these, transformers would quietly make a tokenizer with an empty vocabulary.
    if not any(map(files.has, _VOCABULARY_FILES)):
        raise ConfigError(
            f"{name!r} has no tokenizer: name one with `tokenizer`, or set `skip_tokenizer_init`"
        )
    try:
        pretrained = AutoTokenizer.from_pretrained(
            files.location, revision=files.revision, trust_remote_code=config.trust_remote_code
        )
    except Exception as error:  # tokenizers raises plain `Exception` for a damaged file
        raise ConfigError(f"the tokenizer of {name!r} could not be loaded: {error}") from error
    if not hasattr(pretrained, "backend_tokenizer"):
        raise ConfigError(
            f"the tokenizer of {name!r} is not supported: it has no tokenizer.json form"
        )
    return Tokenizer(pretrained)


def load_tokenizer_without_torch(config: EngineConfig) -> Tokenizer | None:
    """For a process that runs no model: transformers imports torch whenever it can find it."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
    with _hidden("torch"):
        return load_tokenizer(config)


@contextmanager
def _hidden(module: str) -> Iterator[None]:
    if module in sys.modules:
        yield
        return
    sys.modules[module] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[module]
