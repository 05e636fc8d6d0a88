"""Turns texts, token ids and pairs into requests that pool. Every entry point goes through here."""

import re
import reprlib
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

from octavo.calls.pooling_jobs import PoolingJob
from octavo.calls.pooling_outputs import PoolingParams
from octavo.calls.prompts import Prompt, RequestBuilder, as_fields
from octavo.engine.adapters import Adapter
from octavo.engine.errors import ContextLengthError, InvalidRequestError
from octavo.engine.pooling import PoolingActivation, PoolingTask, Readout
from octavo.engine.request import Request
from octavo.engine.sampling_params import SamplingParams, as_token_ids
from octavo.text.chat import ChatOptions
from octavo.text.segments import Segments, cut, join_segments

_ONLY_THE_PROMPT = SamplingParams(max_tokens=0, detokenize=False)
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "messages", "add_special_tokens", "cache_salt")
_SHORT_CHARACTERS = 2**12
_SURROGATE = re.compile("[\ud800-\udfff]")
_FINISHED_CHAT = ChatOptions(add_generation_prompt=False)


class PoolingPlanner:
    """Plans the jobs of one call. Their requests' ids start with `name`."""

    def __init__(self, builder: RequestBuilder, name: str, cache_salt: str | None = None) -> None:
        spec = builder.limits.pooler
        if spec is None:
            problem = "only generates; to pool its hidden states, start it with runner pooling"
            raise InvalidRequestError("model", problem)
        self.spec = spec
        self._builder = builder
        self._context = min(builder.limits.max_model_len, spec.max_length or sys.maxsize)
        self._cache_salt = cache_salt
        self._request_ids = (f"{name}-{number}" for number in count())
        self._tokenized: dict[str, list[int]] = {}
        self._embedded: dict[tuple[str, str, int], PoolingJob] = {}

    def tokenize_ahead(self, inputs: Iterable[Any]) -> None:
        """Short texts, all at once. One by one, they would take a small encoder 3% of its time."""
        tokenizer = self._builder.tokenizer
        texts = {each for each in inputs if type(each) is str and len(each) < _SHORT_CHARACTERS}
        valid = [text for text in texts if not _SURROGATE.search(text)]
        if tokenizer is not None and not (self.spec.lowercases or self.spec.prefix):
            token_ids = tokenizer.encode_many(valid, add_special_tokens=False)
            self._tokenized |= zip(valid, token_ids, strict=True)

    def job(
        self,
        task: PoolingTask | None,
        prompt: Prompt,
        params: PoolingParams | None = None,
        adapter: Adapter | None = None,
        param: str = "prompt",
    ) -> PoolingJob:
        params = _checked(params)
        fields = as_fields(prompt, _PROMPT_KEYS)
        salt = fields.get("cache_salt") or self._cache_salt
        task = self._task(task, params)
        return self._job(task, self._segments(param, fields, params), params, adapter, salt, param)

    def pair(
        self,
        texts: Mapping[str, Any],
        params: PoolingParams | None = None,
        adapter: Adapter | None = None,
    ) -> PoolingJob:
        """A query and a document, by their fields' names. An embedder takes their cosine."""
        params = _checked(params)
        for param, text in texts.items():
            if not isinstance(text, str):
                raise InvalidRequestError(param, f"must be text, got {reprlib.repr(text)}")
        if "embed" in self.spec.tasks:
            query, document = [
                self._embed_once(param, text, params, adapter) for param, text in texts.items()
            ]
            return PoolingJob(query.requests + document.requests, query.shape, "normalize")

        if "classify" not in self.spec.tasks or self.spec.width != 1:
            problem = "cannot score a pair: that takes an embedder, or a classifier with one label"
            raise InvalidRequestError("model", problem)
        task = self._task("classify", params)
        segments = self._encode(texts, params)
        _, document_param = texts  # which is blamed if the pair is too long
        return self._job(task, segments, params, adapter, self._cache_salt, document_param)

    def _embed_once(
        self, param: str, text: str, params: PoolingParams, adapter: Adapter | None
    ) -> PoolingJob:
        key = (text, repr(params), id(adapter))
        if key not in self._embedded:
            self._embedded[key] = self.job("embed", text, params, adapter, param)
        return self._embedded[key]

    def _task(self, task: PoolingTask | None, params: PoolingParams) -> PoolingTask:
        if task and params.task not in (None, task):
            raise InvalidRequestError("task", f"is {params.task}, but this call is to {task}")
        tasks = self.spec.tasks
        task = task or params.task or tasks[0]
        if task not in tasks:
            raise InvalidRequestError("model", f"cannot {task}; it does {' and '.join(tasks)}")
        return task

    def _job(
        self,
        task: PoolingTask,
        segments: Segments,
        params: PoolingParams,
        adapter: Adapter | None,
        salt: Any,
        param: str,
    ) -> PoolingJob:
        if not isinstance(salt, str | None):
            raise InvalidRequestError("cache_salt", "must be a string")
        token_ids, second_start = segments
        if len(token_ids) > self._context:
            raise ContextLengthError.of(param, f"has {len(token_ids)} tokens", self._context)
        per_token = task.startswith("token_")
        positions = (0, len(token_ids)) if per_token else self._positions(token_ids)
        request = Request(
            next(self._request_ids),
            token_ids,
            _ONLY_THE_PROMPT,
            seed=0,
            cache_salt=salt,
            adapter=adapter,
            readout=Readout(*positions, per_token, second_start),
        )
        try:
            self._builder.limits.check(request)
        except InvalidRequestError as error:
            error.param = param if error.param == "prompt" else error.param
            raise

        width = self._width(task, params.dimensions)
        shape = (len(token_ids), width) if per_token else (width,)
        return PoolingJob([request], shape, self._activation(params))

    def _positions(self, token_ids: list[int]) -> tuple[int, int]:
        end = len(token_ids)
        match self.spec.pooling_type:
            case "cls":
                return 0, 1
            case "last":
                while end > 1 and token_ids[end - 1] == self.spec.pad_token_id:
                    end -= 1
                return end - 1, end
        return 0, end

    def _width(self, task: PoolingTask, dimensions: int | None) -> int:
        spec = self.spec
        width = self._builder.limits.hidden_size if task == "token_embed" else spec.width
        if dimensions in (None, width):
            return width
        if spec.labels or spec.dimensions is None:
            problem = "needs a Matryoshka model; if this is one, set is_matryoshka in pooler_config"
            raise InvalidRequestError("dimensions", problem)
        if dimensions not in (spec.dimensions or range(width)):
            allowed = f"one of {spec.dimensions}" if spec.dimensions else f"at most {width}"
            raise InvalidRequestError("dimensions", f"must be {allowed}")
        return dimensions

    def _activation(self, params: PoolingParams) -> PoolingActivation:
        given = params.use_activation
        is_used = self.spec.use_activation if given is None else given
        return self.spec.activation if is_used else "none"

    def _segments(self, param: str, fields: Mapping[str, Any], params: PoolingParams) -> Segments:
        limit = self._limit(params)
        if fields.get("messages") is not None:
            fields = self._builder.chat_prompt(fields["messages"], _FINISHED_CHAT, limit is None)

        if fields.get("prompt_token_ids") is not None:
            token_ids = as_token_ids(param, fields["prompt_token_ids"])
        elif not isinstance(fields.get("prompt"), str):
            raise InvalidRequestError(param, "must be text, token ids or messages")
        elif fields.get("add_special_tokens") is not False:
            return self._encode({param: fields["prompt"]}, params)
        else:
            token_ids = self._encode_bare(param, self.spec.prefix + fields["prompt"], params)
        return Segments(cut(token_ids, limit or len(token_ids), params.truncation_side))

    def _encode(self, texts: Mapping[str, str], params: PoolingParams) -> Segments:
        parts: list[list[int]] = []
        for param, text in texts.items():
            prefix = "" if parts else self.spec.prefix  # a pair has it once
            parts.append(self._encode_bare(param, prefix + text, params))
        tokenizer = self._builder.require_tokenizer("prompt")
        return join_segments(tokenizer, parts, self._limit(params), params.truncation_side)

    def _encode_bare(self, param: str, text: str, params: PoolingParams) -> list[int]:
        builder = self._builder
        if params.truncate_prompt_tokens is None:
            builder.check_start(param, text)
        elif params.truncation_side == "right":
            text = text[: builder.max_characters]
        else:
            text = text[-builder.max_characters :]

        if text not in self._tokenized:  # a query comes with each of its documents
            cased = text.lower() if self.spec.lowercases else text
            self._tokenized[text] = builder.encode(param, cased, add_special_tokens=False)
        return self._tokenized[text]

    def _limit(self, params: PoolingParams) -> int | None:
        limit = params.truncate_prompt_tokens
        context = self._context
        if limit is not None and limit > context:
            problem = f"is {limit}, above max_model_len ({context})"
            raise InvalidRequestError("truncate_prompt_tokens", problem)
        return context if limit == -1 else limit


def pair_up(texts: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Queries and documents, by their fields' names: one to many, or pairwise."""
    first, second = texts
    queries = _as_list(texts[first])
    documents = _as_list(texts[second])
    if len(queries) == 1:
        queries *= len(documents)
    if len(queries) != len(documents):
        problem = f"has {len(queries)} entries, but needs one or {len(documents)}, like {second}"
        raise InvalidRequestError(first, problem)
    return [{first: a, second: b} for a, b in zip(queries, documents, strict=True)]


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _checked(params: PoolingParams | None) -> PoolingParams:
    """Again, since the caller may have changed it."""
    if not isinstance(params, PoolingParams | None):
        problem = f"must be PoolingParams, got {reprlib.repr(params)}"
        raise InvalidRequestError("pooling_params", problem)
    return PoolingParams() if params is None else replace(params)
