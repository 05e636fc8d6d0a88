"""Each route's body, which knows its jobs and the shape of its results."""

import base64
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from octavo.calls.pooling import PoolingPlanner, pair_up
from octavo.calls.pooling_jobs import PoolingJob
from octavo.calls.pooling_outputs import PoolingParams
from octavo.calls.prompts import RequestBuilder
from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError, for_each
from octavo.engine.pooling import PoolerSpec, PoolingTask
from octavo.protocols.http.fields import NOT_BOOLEAN, Body, Integer, Many, example
from octavo.protocols.http.formats import Json
from octavo.protocols.http.origin import CallBody
from octavo.protocols.openai.chat_schemas import ChatFields, ChatMessage
from octavo.protocols.openai.schemas import MAX_PROMPTS, REQUEST_ID, OneOrManyTexts, as_list
from octavo.text.segments import Side

_Texts = Annotated[Many[str], Field(min_length=1, max_length=MAX_PROMPTS)]
_Conversations = Annotated[Many[Many[ChatMessage]], Field(max_length=MAX_PROMPTS)]


class PoolingFields(CallBody, ABC):
    model_config = ConfigDict(extra="forbid")
    id_prefix: ClassVar[str]

    use_activation: bool | None = None
    truncate_prompt_tokens: Integer | None = None
    truncation_side: Side | None = None
    cache_salt: str | None = None
    request_id: str | None = Field(default=None, pattern=REQUEST_ID)

    @abstractmethod
    def jobs(
        self, planner: PoolingPlanner, builder: RequestBuilder, adapter: Adapter | None
    ) -> list[PoolingJob]: ...

    @abstractmethod
    def results(self, values: list[np.ndarray], spec: PoolerSpec) -> Json:
        """The fields of the reply that hold them."""

    def _params(self) -> PoolingParams:
        names = vars(PoolingParams())
        given = {name: value for name, value in self if name in names and value is not None}
        return PoolingParams(**given)


class _InputFields(PoolingFields, ChatFields):
    model_config = ConfigDict(extra="forbid", json_schema_extra=example(input=["Hello", "Bye"]))
    fixed_task: ClassVar[PoolingTask | None] = None

    input: OneOrManyTexts | None = None
    messages: Many[ChatMessage] | _Conversations | None = None
    add_special_tokens: bool | None = None

    @property
    def needs_sandbox(self) -> bool:
        return self.chat_template is not None

    @property
    def num_prompts(self) -> int:
        return len(self._inputs)

    def jobs(
        self, planner: PoolingPlanner, builder: RequestBuilder, adapter: Adapter | None
    ) -> list[PoolingJob]:
        params = self._params()
        is_chat = self.messages is not None
        if is_chat and self.add_special_tokens:
            raise InvalidRequestError("add_special_tokens", "is up to the chat template")
        for name in ChatFields.model_fields.keys() - Body.model_fields.keys():
            if getattr(self, name) and not is_chat:
                raise InvalidRequestError(name, "needs messages")
        self.add_generation_prompt = bool(self.add_generation_prompt)  # the chat is over

        def job(given: Any) -> PoolingJob:
            if is_chat:
                prompt = self.chat_prompt(given, builder, params.truncate_prompt_tokens is None)
                return planner.job(self.fixed_task, prompt, params, adapter, "messages")
            key = "prompt" if isinstance(given, str) else "prompt_token_ids"
            prompt = {key: given, "add_special_tokens": self.add_special_tokens}
            return planner.job(self.fixed_task, prompt, params, adapter, "input")

        return for_each(job, self._inputs)

    @cached_property
    def _inputs(self) -> list[Any]:
        if (self.input is None) == (self.messages is None):
            raise InvalidRequestError("input", "or messages must be given, and not both")
        if self.input is not None:
            return as_list("input", self.input)
        is_several = self.messages and isinstance(self.messages[0], list)
        return list(self.messages or ()) if is_several else [self.messages]


class _VectorFields(_InputFields):
    dimensions: Integer | None = None
    encoding_format: Literal["float", "base64"] | None = None
    embed_dtype: Literal["float32"] | None = None
    endianness: Literal["native", "little"] | None = None

    def _encoded(self, values: np.ndarray) -> np.ndarray | str:
        if self.encoding_format == "base64":
            return base64.b64encode(values.astype("<f4").tobytes()).decode()
        return values


class EmbeddingsBody(_VectorFields):
    id_prefix: ClassVar = "embd"
    fixed_task: ClassVar = "embed"

    def results(self, values: list[np.ndarray], spec: PoolerSpec) -> Json:
        return _listing([{"object": "embedding", "embedding": self._encoded(x)} for x in values])


class PoolingBody(_VectorFields):
    id_prefix: ClassVar = "pool"

    task: PoolingTask | None = None

    def results(self, values: list[np.ndarray], spec: PoolerSpec) -> Json:
        return _listing([{"object": "pooling", "data": self._encoded(x)} for x in values])


class ClassifyBody(_InputFields):
    id_prefix: ClassVar = "classify"
    fixed_task: ClassVar = "classify"

    def results(self, values: list[np.ndarray], spec: PoolerSpec) -> Json:
        return _listing(
            [{"label": spec.labels[x.argmax()], "probs": x, "num_classes": len(x)} for x in values]
        )


class _PairFields(PoolingFields):
    @property
    def num_prompts(self) -> int:
        return len(self._pairs)

    def jobs(
        self, planner: PoolingPlanner, builder: RequestBuilder, adapter: Adapter | None
    ) -> list[PoolingJob]:
        params = self._params()
        return for_each(lambda pair: planner.pair(pair, params, adapter), self._pairs)

    @cached_property
    def _pairs(self) -> list[dict[str, str]]:
        return pair_up(self._sides())

    @abstractmethod
    def _sides(self) -> Json:
        """The queries and the documents, by their fields' names."""


class ScoreBody(_PairFields):
    model_config = ConfigDict(json_schema_extra=example(queries="Pets?", documents=["Cat", "Car"]))
    id_prefix: ClassVar = "score"

    queries: _Texts | str = Field(validation_alias=AliasChoices("queries", "text_1"))
    documents: _Texts | str = Field(validation_alias=AliasChoices("documents", "text_2"))

    def results(self, values: list[np.ndarray], spec: PoolerSpec) -> Json:
        return _listing([{"object": "score", "score": x.item()} for x in values])

    def _sides(self) -> Json:
        return {"queries": self.queries, "documents": self.documents}


class Document(BaseModel, extra="forbid"):
    text: str


class RerankBody(_PairFields):
    model_config = ConfigDict(json_schema_extra=example(query="Pets?", documents=["Cat", "Car"]))
    id_prefix: ClassVar = "rerank"

    query: str
    documents: Many[Document | str] = Field(min_length=1, max_length=MAX_PROMPTS)
    top_n: Annotated[int, Field(ge=0), NOT_BOOLEAN] | None = None  # 0 is all
    return_documents: bool | None = None

    def results(self, values: list[np.ndarray], spec: PoolerSpec) -> Json:
        results = []
        for index, (value, text) in enumerate(zip(values, self._texts(), strict=True)):
            document = {} if self.return_documents is False else {"document": {"text": text}}
            results.append({"index": index, **document, "relevance_score": value.item()})
        results.sort(key=lambda result: result["relevance_score"], reverse=True)
        return {"results": results[: self.top_n or None]}

    def _sides(self) -> Json:
        return {"query": self.query, "documents": self._texts()}

    def _texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]


def _listing(entries: list[Json]) -> Json:
    data = [{"index": index, **entry} for index, entry in enumerate(entries)]
    return {"object": "list", "data": data}


BODY_OF_PATH: dict[str, type[PoolingFields]] = {
    "/v1/embeddings": EmbeddingsBody,
    "/classify": ClassifyBody,
    "/pooling": PoolingBody,
    **dict.fromkeys(("/score", "/v1/score"), ScoreBody),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), RerankBody),
}
