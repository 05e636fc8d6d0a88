"""Text to token ids and back, through transformers' tokenizers and chat templates."""

import json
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
from octavo.engine.loading.source import ModelSource
from octavo.text.markup import Markup, ParserNames, detect_markup

_VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "vocab.json",
    "vocab.txt",
    "sentencepiece.bpe.model",
)
_SETTINGS_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_WORD_MARKERS = ("\N{LOWER ONE EIGHTH BLOCK}", "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}")
_LONG_DECODE_TOKENS = 1024
_LONG_TEXT_CHARACTERS = 2**19
_TOKENS_AT_A_CUT = 256  # far more than cutting a text inside a word can add
_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the rest from U+0100 upward."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in printable]
    alphabet = {chr(byte): byte for byte in printable}
    for code_point, byte in enumerate(others, 0x100):
        alphabet[chr(code_point)] = byte
    return alphabet


_BYTE_OF_CHARACTER = _byte_level_alphabet()


class Tokenizer:
    def __init__(self, pretrained: Any, parser_names: ParserNames | None = None) -> None:
        self.parser_names = parser_names or ParserNames()
        self.pretrained = pretrained  # transformers' own object
        self._backend = pretrained.backend_tokenizer
        self._backend.no_truncation()  # tokenizer.json may ask for both; transformers does neither
        self._backend.no_padding()

        added = self._backend.get_added_tokens_decoder()
        self._added_texts = {token_id: token.content for token_id, token in added.items()}
        self.added_ids = {text: token_id for token_id, text in self._added_texts.items()}
        self.special_ids = {token_id for token_id, token in added.items() if token.special}
        self.eos_token_id: int | None = pretrained.eos_token_id

        decoder_types = _decoder_types(self._backend.decoder)
        self._is_byte_level = "ByteLevel" in decoder_types
        self.spells_any_byte = self._is_byte_level or "ByteFallback" in decoder_types
        self._only_joins_bytes = decoder_types == {"ByteLevel"}
        self._fixed_texts: dict[int, str] = {}

    def encode(
        self, text: str, *, add_special_tokens: bool = True, param: str = "prompt"
    ) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(
                param, f"has a lone surrogate at character {error.start}"
            ) from None
        if len(text) > _LONG_TEXT_CHARACTERS:
            # `encode` also builds offsets and token strings: twice the time, holding the GIL.
            return self.encode_many([text], add_special_tokens=add_special_tokens)[0]
        token_ids: list[int] = self.pretrained.encode(
            text, add_special_tokens=add_special_tokens, verbose=False
        )
        return token_ids

    def encode_many(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        """On all cores. The texts must have no lone surrogate."""
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def encode_unspaced(self, text: str) -> list[int]:
        """As after a bracket or a newline, if `encode` would put a space first. Else empty."""
        backend = self._backend
        if backend.normalizer is not None:
            text = backend.normalizer.normalize_str(text)
        words = [text]
        if backend.pre_tokenizer is not None:
            words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]
        if not words or not words[0].startswith(_WORD_MARKERS):
            return []
        words[0] = words[0][1:]
        return [token.id for word in words for token in backend.model.tokenize(word)]

    def special_tokens_in(self, text: str) -> dict[int, str]:
        texts = ((token_id, self._added_texts[token_id]) for token_id in sorted(self.special_ids))
        return {token_id: token for token_id, token in texts if token in text}

    def least_tokens(self, text: str, limit: int, param: str) -> int:
        """A cheap lower bound on a text's tokens, which exceeds `limit` if it is far too long."""
        size = 2**15 + 8 * limit
        if len(text) <= 2 * size:
            return 0
        start = self.encode(text[:size], add_special_tokens=False, param=param)
        return len(start) - _TOKENS_AT_A_CUT

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """Ids that the model has and the tokenizer lacks have no text."""
        if len(token_ids) > _LONG_DECODE_TOKENS:  # only `decode_batch` releases the GIL
            return str(self._backend.decode_batch([token_ids], skip_special_tokens)[0])
        text: str = self._backend.decode(token_ids, skip_special_tokens)
        return text

    def fixed_text(self, token_id: int) -> str:
        """What a token adds after any whole character. Empty if that may depend on its context."""
        if token_id not in self._fixed_texts:
            text = self.decode([token_id]) if self._only_joins_bytes else ""
            self._fixed_texts[token_id] = "" if "\N{REPLACEMENT CHARACTER}" in text else text
        return self._fixed_texts[token_id]

    def token_bytes(self, token_id: int, *, first: bool) -> bytes:
        """What a token adds to the text. Some tokenizers drop the space before the first word."""
        if token_id in self._added_texts:
            return str(self._added_texts[token_id]).encode()
        piece = self._backend.id_to_token(token_id) or ""
        if self._is_byte_level and set(piece) <= _BYTE_OF_CHARACTER.keys():
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        byte_token = _BYTE_FALLBACK_TOKEN.fullmatch(piece)
        if byte_token:
            return bytes.fromhex(byte_token[1])
        context = [] if first else self._some_word
        context_length = len(self.decode(context))
        text = self.decode([*context, token_id])
        return text[context_length:].encode()

    @cached_property
    def pieces(self) -> dict[int, bytes]:
        """The bytes of every ordinary token, in the middle of a text."""
        ordinary = set(range(self._backend.get_vocab_size())) - self.special_ids
        return {token_id: self.token_bytes(token_id, first=False) for token_id in ordinary}

    def markup(self, template: object = None) -> Markup:
        """Of replies to its own chat template, to one of those by name, or to another."""
        own = self.pretrained.chat_template  # several are a dict by name
        if isinstance(own, dict):
            template = own.get(template, template)
        template = str(template or own)
        response_template = getattr(self.pretrained, "response_template", None)
        return detect_markup(template, self.added_ids, response_template, self.parser_names)

    def as_json(self) -> str:
        text: str = self._backend.to_str()
        return text

    @cached_property
    def _some_word(self) -> list[int]:
        return self.encode("a", add_special_tokens=False)


def _decoder_types(decoder: Any) -> set[str]:
    """The types of a decoder and, if it is a sequence, of its steps at any depth."""
    if decoder is None:
        return set()
    # Its state is its part of tokenizer.json. Parsing all of that would read the vocabulary too.
    pending = [json.loads(decoder.__getstate__())]
    types = set()
    while pending:
        description = pending.pop()
        types.add(description["type"])
        pending += description.get("decoders", [])
    return types


def load_tokenizer(config: EngineConfig) -> Tokenizer | None:
    parser_names = ParserNames.of(config)
    if config.skip_tokenizer_init:
        return None
    from transformers import AutoTokenizer, PreTrainedConfig

    files = _tokenizer_files(config)
    name = files.model
    try:
        pretrained = AutoTokenizer.from_pretrained(
            files.location,
            revision=files.revision,
            trust_remote_code=config.trust_remote_code,
            local_files_only=files.is_offline,
            config=None if files.has("config.json") else PreTrainedConfig(),  # as for an adapter
        )
    except Exception as error:  # tokenizers raises plain `Exception` for a damaged file
        raise ConfigError(f"the tokenizer of {name!r} could not be loaded: {error}") from error
    if not hasattr(pretrained, "backend_tokenizer"):
        raise ConfigError(
            f"the tokenizer of {name!r} is not supported: it has no tokenizer.json form"
        )
    if pretrained.chat_template is None:  # a multimodal model's may be only its processor's
        processor = files.read_json("chat_template.json") or {}
        pretrained.chat_template = processor.get("chat_template")
    return Tokenizer(pretrained, parser_names)


def _tokenizer_files(config: EngineConfig) -> ModelFiles:
    """An adapter may have a tokenizer of its own, with more tokens than its base's."""
    if config.tokenizer:
        candidates = [ModelFiles(config.tokenizer, last_files=_VOCABULARY_FILES)]
    else:
        source = ModelSource(config.model, config.revision)
        source.base.config()  # if it is damaged, say that
        candidates = [source.files, source.base]
    for files in candidates:
        # transformers would take one that it could not download for one that does not exist.
        settings = [name for name in _SETTINGS_FILES if files.has(name)]
        # Without these, transformers would quietly make a tokenizer with an empty vocabulary.
        if any(map(files.has, _VOCABULARY_FILES)):
            return files
        if settings and files is not candidates[-1]:
            raise ConfigError(
                f"{files.model!r} has {settings[0]}, but no vocabulary. Save the whole tokenizer"
                " there, or name one with `tokenizer`"
            )
    name = candidates[0].model
    raise ConfigError(
        f"{name!r} has no tokenizer: name one with `tokenizer`, or set `skip_tokenizer_init`"
    )


@contextmanager
def torch_hidden() -> Iterator[None]:
    """For a process that runs no model: transformers imports torch whenever it can find it."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
    if "torch" in sys.modules:
        yield
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]
