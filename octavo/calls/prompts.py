"""Turns what users pass into checked requests. Every entry point goes through here."""

import random
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from octavo.calls.lora import as_floats
from octavo.engine.adapters import Adapter
from octavo.engine.errors import ContextLengthError, InvalidRequestError
from octavo.engine.limits import Limits
from octavo.engine.request import Request
from octavo.engine.sampling_params import MAX_PHRASES, SamplingParams, as_token_ids
from octavo.engine.structured import ReasoningBlock
from octavo.text.chat import ChatOptions, Message, render_chat
from octavo.text.reasoning import block_in_prompt
from octavo.text.stop_strings import stop_pieces
from octavo.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Mapping[str, Any]

_PROMPT_KEYS = (
    "prompt",
    "prompt_token_ids",
    "add_special_tokens",
    "decoder_prompt_token_ids",
    "cache_salt",
    "draft_token_ids",
    "prompt_embedding_table",
)


class RequestBuilder:
    def __init__(self, tokenizer: Tokenizer | None, limits: Limits, seed: int | str | None) -> None:
        self.tokenizer = tokenizer
        self.limits = limits
        self._seeds = random.Random(seed)

    def build(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        adapter: Adapter | None = None,
    ) -> Request:
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError(
                "sampling_params", f"must be SamplingParams, got {reprlib.repr(params)}"
            )
        self.limits.check_generates()
        params = replace(params)  # checked again and copied: the caller may change it
        if self.limits.stop_strings and not (params.ignore_eos or params.structured_outputs):
            # As many as fit, since the limit is checked again in the engine's process.
            params.stop = [*(params.stop or ()), *self.limits.stop_strings][:MAX_PHRASES]
        fields = as_fields(prompt)
        token_ids = self._token_ids(fields, params.truncate_prompt_tokens)
        pieces = {}
        if params.stop:
            tokenizer = self.require_tokenizer("stop")
            if params.beam_width:
                pieces = stop_pieces(tokenizer, tuple(params.stop), params.skip_special_tokens)
        draft = fields.get("draft_token_ids")
        salt = fields.get("cache_salt")
        if not isinstance(salt, str | None):
            raise InvalidRequestError("cache_salt", "must be a string")

        decoder_prompt = self._decoder_prompt(fields.get("decoder_prompt_token_ids"))
        request = Request(
            request_id,
            prompt_token_ids=decoder_prompt or token_ids,
            encoder_token_ids=token_ids if decoder_prompt else [],
            params=params,
            seed=self._seed(params),
            bad_word_ids=self._bad_word_ids(params.bad_words or ()),
            cache_salt=salt,
            adapter=adapter,
            prompt_table=_table(fields.get("prompt_embedding_table")),
            draft_token_ids=[] if draft is None else as_token_ids("draft_token_ids", draft),
            stop_pieces=pieces,
        )
        self.limits.check(request)
        self.check_structure(params)
        request.reasoning = self._reasoning(request)
        return request

    def sibling(self, first: Request, request_id: str) -> Request:
        """For another prompt of the same call. All else is shared, so it is made and kept once."""
        return replace(first, request_id=request_id, seed=self._seed(first.params))

    def set_prompt(self, request: Request, prompt: Prompt) -> None:
        token_ids = self._token_ids(as_fields(prompt), request.params.truncate_prompt_tokens)
        if request.encoder_token_ids:
            request.encoder_token_ids = token_ids
        else:
            request.prompt_token_ids = token_ids
        self.limits.check(request)
        request.reasoning = self._reasoning(request)

    def check_structure(self, params: SamplingParams) -> None:
        if params.structured_outputs is None:
            return
        from octavo.text.grammars import check_structure  # only this needs llguidance

        self._check_can_guide("structured_outputs")
        check_structure(params.structured_outputs)

    def chat_prompt(
        self,
        messages: Sequence[Message],
        options: ChatOptions | None = None,
        must_fit: bool = False,
    ) -> dict[str, Any]:
        tokenizer = self.require_tokenizer("messages")
        text = render_chat(tokenizer.pretrained, messages, options or ChatOptions())
        if must_fit:
            self.check_start("messages", text)
        # The template writes its own special tokens, so adding more would double the BOS.
        token_ids = self.encode("messages", text, add_special_tokens=False)
        return {"prompt": text, "prompt_token_ids": token_ids}

    def encode(self, param: str, text: str, add_special_tokens: bool) -> list[int]:
        """Refuses what could never fit: tokenizing takes hundreds of bytes per character."""
        self._check_characters(param, text)
        tokenizer = self.require_tokenizer(param)
        return tokenizer.encode(text, add_special_tokens=add_special_tokens, param=param)

    def require_tokenizer(self, param: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequestError(param, "needs a tokenizer, but skip_tokenizer_init is set")
        return self.tokenizer

    @property
    def max_characters(self) -> int:
        return 2**20 + 16 * self.limits.max_model_len

    def _check_can_guide(self, param: str) -> None:
        if not self.require_tokenizer(param).spells_any_byte or not self.limits.eos_token_ids:
            raise InvalidRequestError(
                param, "is not supported for this model, which lacks byte tokens or an end token"
            )

    def _reasoning(self, request: Request) -> ReasoningBlock | None:
        """Raw text matches its grammar from the first token, unless reasoning was asked about."""
        tokenizer = self.tokenizer
        has_budget = request.params.thinking_token_budget is not None
        if has_budget:
            self._check_can_guide("thinking_token_budget")
        if tokenizer is None:
            return None
        if not (has_budget or (request.is_guided and tokenizer.parser_names.reasoning)):
            return None

        tags = tokenizer.markup().tags
        if tags is None and has_budget:
            raise InvalidRequestError("thinking_token_budget", "needs a reasoning_parser")
        return None if tags is None else block_in_prompt(tags, request.prompt_token_ids, tokenizer)

    def _seed(self, params: SamplingParams) -> int:
        return self._seeds.getrandbits(63) if params.seed is None else params.seed

    def _token_ids(self, fields: Mapping[str, Any], keep_last: int | None) -> list[int]:
        if fields.get("prompt_token_ids") is not None:
            token_ids = as_token_ids("prompt", fields["prompt_token_ids"])
        else:
            text = fields.get("prompt")
            if not isinstance(text, str):
                raise InvalidRequestError("prompt", "must be text, or come as prompt_token_ids")
            if not text:  # special tokens alone are no prompt
                raise InvalidRequestError("prompt", "is empty")
            if keep_last is None:
                self.check_start("prompt", text)
            else:
                text = text[-self.max_characters :]
            add_special_tokens = fields.get("add_special_tokens") is not False
            token_ids = self.encode("prompt", text, add_special_tokens)
        return token_ids if keep_last is None else token_ids[-keep_last:]

    def _check_characters(self, param: str, text: str) -> None:
        if len(text) > self.max_characters:
            problem = f"has {len(text):,} characters"
            raise ContextLengthError.of(param, problem, self.limits.max_model_len)

    def check_start(self, param: str, text: str) -> None:
        """Refuse a long text by its start, if that alone is far more than the context."""
        self._check_characters(param, text)
        context = self.limits.max_model_len
        count = self.require_tokenizer(param).least_tokens(text, context, param)
        if count > context:
            raise ContextLengthError.of(param, f"has at least {count} tokens", context)

    def _decoder_prompt(self, given: Any) -> list[int]:
        """What an encoder-decoder model's decoder starts from. Empty for other models."""
        start = self.limits.decoder_start_token_id
        if start is None:
            if given is not None:
                raise InvalidRequestError(
                    "decoder_prompt_token_ids", "needs an encoder-decoder model"
                )
            return []
        token_ids = [] if given is None else as_token_ids("decoder_prompt_token_ids", given)
        return token_ids if token_ids[:1] == [start] else [start, *token_ids]

    def _bad_word_ids(self, words: Sequence[str]) -> list[list[int]]:
        spellings: set[tuple[int, ...]] = {(token_id,) for token_id in self.limits.suppressed_ids}
        for word in words:
            tokenizer = self.require_tokenizer("bad_words")
            for text in _spellings(word):
                token_ids = tokenizer.encode(text, add_special_tokens=False, param="bad_words")
                spellings.add(tuple(token_ids))
                if not text[0].isspace():
                    spellings.add(tuple(tokenizer.encode_unspaced(text)))
        return [list(spelling) for spelling in sorted(spellings) if spelling]


def prompt_text(prompt: Prompt) -> str | None:
    text: str | None = as_fields(prompt).get("prompt")
    return text


def _table(given: Any) -> np.ndarray | None:
    if given is None:
        return None
    table = as_floats("prompt_embedding_table", given)
    if table.ndim != 2 or not np.isfinite(table).all():
        raise InvalidRequestError("prompt_embedding_table", "must be rows of finite numbers")
    return table


def _spellings(word: str) -> list[str]:
    """A word has one token at the start of a line, and another after a space."""
    bare = word.removeprefix(" ")
    return [word] if not bare or bare[0].isspace() else [bare, " " + bare]


def as_fields(prompt: Prompt, keys: Sequence[str] = _PROMPT_KEYS) -> Mapping[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not isinstance(prompt, Mapping):
        return {"prompt_token_ids": prompt}
    for key in prompt:
        if key not in keys:
            raise InvalidRequestError(
                str(key), f"is not supported in a prompt; these are: {', '.join(keys)}"
            )
    return prompt
