"""Cuts pairs and texts into requests that only score.

`LLM` and the gateway differ only in how they run those requests.
"""

import logging
import math
import reprlib
from collections.abc import Sequence
from numbers import Integral
from os.path import commonprefix
from typing import Any

from octavo.calls.likelihood import ScoringJob
from octavo.calls.prompts import RequestBuilder
from octavo.engine.adapters import Adapter
from octavo.engine.errors import ContextLengthError, InvalidRequestError, for_each
from octavo.engine.request import Request
from octavo.engine.sampling_params import SamplingParams, as_token_ids

logger = logging.getLogger("octavo")

Text = str | Sequence[int]

_SCORE_ONLY = SamplingParams(max_tokens=0, prompt_logprobs=0, detokenize=False)


class ScoringPlanner:
    """Plans the jobs of one call. Their requests' ids start with `name`."""

    def __init__(
        self,
        builder: RequestBuilder,
        name: str,
        *,
        window: int | None = None,
        stride: int | None = None,
        add_bos: bool | None = None,
        cache_salt: str | None = None,
        max_requests: int | None = None,
        max_tokens: int | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        builder.limits.check_generates()
        self._builder = builder
        self._name = name
        self._decoder_start = builder.limits.decoder_start_token_id
        for param, value in {"window": window, "stride": stride, "add_bos": add_bos}.items():
            if value is not None and self._decoder_start is not None:
                raise InvalidRequestError(param, "is not supported for encoder-decoder models")
        if add_bos not in (None, True, False):
            raise InvalidRequestError("add_bos", f"must be true or false, got {add_bos!r}")
        context = builder.limits.max_model_len
        self._window = _size("window", window, default=context, most=context)
        half_window = max(self._window // 2, 1)
        self._stride = _size("stride", stride, default=half_window, most=self._window)
        self._add_bos = add_bos
        self._cache_salt = cache_salt
        self._max_requests = max_requests or math.inf
        self._max_tokens = max_tokens or math.inf
        self._adapter = adapter
        self._num_requests = 0
        self._num_window_tokens = 0
        self._has_warned = False

    def pairs(self, pairs: Sequence[tuple[Text, Text]]) -> list[ScoringJob]:
        return for_each(self._pair, pairs)

    def texts(self, texts: Sequence[Text], sources: Sequence[Text] | None) -> list[ScoringJob]:
        if sources is None and self._decoder_start is not None:
            raise InvalidRequestError(
                "source", "is needed: this model scores a text given a source"
            )
        if sources is not None and self._decoder_start is None:
            raise InvalidRequestError("source", "needs an encoder-decoder model")
        if sources is None:
            return for_each(self._text, texts)
        if len(sources) != len(texts):
            raise InvalidRequestError(
                "source", f"has {len(sources)} entries for {len(texts)} texts"
            )
        return for_each(self._text_given_source, texts, sources)

    def _pair(self, pair: Any) -> ScoringJob:
        if isinstance(pair, str) or not isinstance(pair, Sequence) or len(pair) != 2:
            raise InvalidRequestError(
                "pairs", f"must each be (context, continuation), got {reprlib.repr(pair)}"
            )
        context, continuation = pair
        target = self._encode("continuation", continuation, special=False)
        if self._decoder_start is not None:
            source = self._encode("context", context)
            return ScoringJob(target, [self._translation("continuation", source, target)])

        before = self._encode("context", context, may_be_empty=True)
        if isinstance(context, str) and isinstance(continuation, str):
            # As the model saw such text in training: tokenized whole, spaces with the next word.
            whole = self._encode("continuation", context + continuation)
            before = self._encode("context", context.rstrip(), may_be_empty=True)
            num_shared = len(commonprefix([before, whole[:-1]]))  # noqa: RUF071
            before = whole[:num_shared]
            target = whole[num_shared:]
        if not before:  # the first token needs a position to be predicted from
            before = [self._bos("context")]
        token_ids = self._fit(before + target, len(target))
        first_scored = len(token_ids) - len(target)
        return ScoringJob(token_ids, [self._request("continuation", token_ids, first_scored)])

    def _text(self, text: Text) -> ScoringJob:
        if isinstance(text, str) and self._max_requests < math.inf:
            self._check_start(text)
        token_ids = self._encode("text", text, special=self._add_bos is None)
        if self._add_bos and token_ids[0] != self._bos("add_bos"):
            token_ids.insert(0, self._bos("add_bos"))
        num_bytes = None
        if isinstance(text, str):  # nothing predicts the first token, so its bytes do not count
            unscored = self._builder.require_tokenizer("text").token_bytes(token_ids[0], first=True)
            num_bytes = len(text.encode().removeprefix(unscored))
        return ScoringJob(token_ids, self._windows(token_ids), num_bytes)

    def _check_start(self, text: str) -> None:
        """Refuse a text that needs far too many windows, without tokenizing all of it."""
        most = int(self._max_requests) * self._stride + self._window + 1
        count = self._builder.require_tokenizer("text").least_tokens(text, most, "text")
        self._check_room("text", (count - self._window - 1) // self._stride)

    def _text_given_source(self, text: Text, source: Text) -> ScoringJob:
        target = self._encode("text", text)
        request = self._translation("text", self._encode("source", source), target)
        num_bytes = len(text.encode()) if isinstance(text, str) else None
        return ScoringJob(target, [request], num_bytes)

    def _windows(self, token_ids: list[int]) -> list[Request]:
        """Each window scores the tokens that the one before it did not reach."""
        size = max(self._window, self._stride + 1)  # they must overlap, or a token is left out
        starts = range(0, max(len(token_ids) - size, 0) + self._stride, self._stride)
        self._check_room("text", len(starts))
        self._num_window_tokens += len(starts) * min(size, len(token_ids))
        if self._num_window_tokens > self._max_tokens:
            problem = f"needs windows of more than {self._max_tokens:,} tokens in all"
            raise InvalidRequestError("text", f"{problem}; send less, or raise stride")
        requests = []
        for start in starts:
            first_scored = 1 if start == 0 else size - self._stride
            requests.append(self._request("text", token_ids[start : start + size], first_scored))
        return requests

    def _fit(self, token_ids: list[int], num_scored: int) -> list[int]:
        if num_scored > self._window:
            raise ContextLengthError.of("continuation", f"has {num_scored} tokens", self._window)
        if len(token_ids) > self._window + 1 and not self._has_warned:
            self._has_warned = True
            logger.warning("contexts lose their start to fit max_model_len (%d)", self._window)
        return token_ids[-(self._window + 1) :]  # the last token needs no position

    def _translation(self, param: str, source: list[int], target: list[int]) -> Request:
        assert self._decoder_start is not None
        return self._request(param, [self._decoder_start, *target], 1, source)

    def _request(
        self, param: str, token_ids: list[int], first_scored: int, source: list[int] | None = None
    ) -> Request:
        self._check_room(param, 1)
        self._num_requests += 1
        prompt = {
            "prompt_token_ids": source or token_ids,
            "decoder_prompt_token_ids": token_ids if source else None,
            "cache_salt": self._cache_salt,
        }
        request_id = f"{self._name}-{self._num_requests}"
        try:
            request = self._builder.build(request_id, prompt, _SCORE_ONLY, self._adapter)
        except InvalidRequestError as error:  # name the field as the caller knows it
            if error.param == "lora_request":
                raise
            if source and error.param == "prompt":
                param = "source" if param == "text" else "context"
            raise type(error)(param, error.problem) from None
        request.first_scored = first_scored
        return request

    def _check_room(self, param: str, num_windows: int) -> None:
        if self._num_requests + num_windows > self._max_requests:
            raise InvalidRequestError(
                param, f"needs more than {self._max_requests} windows; send less, or raise stride"
            )

    def _encode(
        self, param: str, text: Text, special: bool = True, may_be_empty: bool = False
    ) -> list[int]:
        if isinstance(text, str):
            tokenizer = self._builder.require_tokenizer(param)
            token_ids = tokenizer.encode(text, add_special_tokens=special, param=param)
        else:
            token_ids = as_token_ids(param, text)
            self._builder.limits.check_ids(param, token_ids)
        is_empty_text = isinstance(text, str) and not text  # it may still get special tokens
        if (is_empty_text or not token_ids) and not may_be_empty:
            raise InvalidRequestError(param, "is empty")
        return token_ids

    def _bos(self, param: str) -> int:
        """A model without a BOS token saw texts begin after an EOS."""
        tokenizer = self._builder.require_tokenizer(param).pretrained
        for token_id in (tokenizer.bos_token_id, tokenizer.eos_token_id):
            if token_id is not None:
                return int(token_id)
        raise InvalidRequestError(param, "needs a BOS or EOS token, and the tokenizer has neither")


def _size(param: str, value: Any, default: int, most: int) -> int:
    if value is None:
        return default
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or not 1 <= int(value) <= most:
        raise InvalidRequestError(param, f"must be an integer from 1 to {most}, got {value!r}")
    return int(value)
