"""Routes that are a chat in other words. Their replies are blocks: reasoning, text or a call."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from fastapi.exceptions import RequestValidationError
from pydantic import ConfigDict, ValidationError

from octavo.calls.call import Update, Usage
from octavo.calls.chat import MessageReader
from octavo.calls.prompts import RequestBuilder
from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError
from octavo.engine.request import Delta
from octavo.engine.versions import StreamVersions
from octavo.protocols.http.formats import Json
from octavo.protocols.http.origin import CallBody
from octavo.protocols.http.parsing import check_field
from octavo.protocols.openai.chat_schemas import ChatBody
from octavo.protocols.openai.extra_fields import check_extra_fields
from octavo.text.parsers.events import Content, Event, Reasoning, ToolCall

# A chat's fields that these routes have no place for, and the values at which they do nothing.
_ONLY_FOR_CHAT: dict[str, tuple[Any, ...]] = {
    "detokenize": (True,),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "messages": (),
    "n": (1,),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "top_logprobs": (0,),
}
_KEEP_ALIVE_S = 10  # a call is held until it is whole, and clients give up on a silent stream


class TranslatedBody(CallBody, ABC):
    """Fields that it does not declare are a chat's, such as `seed`."""

    model_config = ConfigDict(extra="allow")
    own_names: ClassVar[Mapping[str, str]]  # of a chat's fields
    refused: ClassVar[Mapping[str, tuple[Any, ...]]]  # unless they have one of these values

    @property
    def needs_sandbox(self) -> bool:
        return True  # it is not known before the translation

    def as_chat(self) -> ChatBody:
        others = {k: v for k, v in (self.model_extra or {}).items() if v is not None}
        for name, neutral in {**_ONLY_FOR_CHAT, **self.refused}.items():
            if name in others and others.pop(name) not in neutral:
                raise InvalidRequestError(name, "is not supported on this route")

        own = {name: value for name, value in self._chat_fields().items() if value is not None}
        if isinstance(others.get("chat_template_kwargs"), dict):
            given = others.pop("chat_template_kwargs")
            own["chat_template_kwargs"] = own.get("chat_template_kwargs", {}) | given
        for name in sorted(own.keys() & others.keys()):
            raise InvalidRequestError(name, f"and {self.own_name(name)} exclude each other")

        check_field("messages", own["messages"])
        try:
            chat = ChatBody.model_validate(others | own)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            field, *path = first["loc"]
            location = (self.own_name(str(field)), *path)
            raise RequestValidationError([{**first, "loc": location}]) from None
        check_extra_fields(chat)
        return chat

    def own_name(self, param: str) -> str:
        return param if param in (self.model_extra or {}) else self.own_names.get(param, param)

    @abstractmethod
    def _chat_fields(self) -> Json:
        """What its own fields come to. None stands for a field that is not set."""


def unsupported(param: str, item: Any, known: Mapping[str, str]) -> InvalidRequestError:
    """`known` says what an item of each supported type needs."""
    kind = item.get("type") if isinstance(item, dict) else type(item).__name__
    if isinstance(kind, str) and kind in known:
        return InvalidRequestError(param, f"has a {kind} that needs {known[kind]}")
    problem = f"has the type {kind!r:.60}, which is not supported; these are: {', '.join(known)}"
    return InvalidRequestError(param, problem)


def joined_text(content: Any, text_of_part: Callable[[Any], str]) -> str:
    """`content` is text, one part or a list of them."""
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    return "\n".join(map(text_of_part, parts))


class BlockReply(ABC):
    """A whole reply is made by running its stream, so the two cannot differ."""

    def __init__(
        self,
        body: TranslatedBody,
        builder: RequestBuilder,
        request_id: str,
        adapter: Adapter | None,
        defaults: Mapping[str, Any],
    ) -> None:
        chat_body = None
        try:
            chat_body = body.as_chat()
            chat, request = chat_body.plan(builder, request_id, adapter, defaults)
        except InvalidRequestError as error:
            param = error.param if chat_body is None else chat_body.own_name(error.param)
            error.param = body.own_name(param)
            raise

        self.requests = [request]
        self.streams = bool(chat_body.stream)
        self.prompt_output = Counter[str]()
        self.has_unsent_prompt_output = False
        self._reader = MessageReader(chat, request_id, chat_body.include_reasoning is not False)
        self._blocks: list[Event] = []  # that have ended
        self._open: list[Reasoning | Content] = []  # the pieces of the next one
        self._usage = Usage()
        self._versions = StreamVersions()
        self._last_event_at: float | None = None

    def whole(self, update: Update) -> Json:
        for _ in self.chunks(update):
            pass
        [(_, delta)] = update.deltas
        return self._result(delta)

    def chunks(self, update: Update) -> Iterator[Json]:
        [(_, delta)] = update.deltas
        self._usage = update.usage
        self._versions.label([delta])
        now = time.monotonic()
        if self._last_event_at is None:
            self._last_event_at = now
            yield from self._begin()

        for event in self._reader.push(delta):
            self._last_event_at = now
            yield from self._add(event)
        if delta.finish_reason is not None:
            yield from self._close(delta)
            yield from self._end(delta)
        elif now - self._last_event_at > _KEEP_ALIVE_S:
            self._last_event_at = now
            yield self._keep_alive()

    def closing_chunks(self) -> list[Json]:
        return []

    def _add(self, event: Event) -> Iterator[Json]:
        if self._open and type(self._open[0]) is not type(event):
            yield from self._close()
        if not self._open:
            yield from self._start_block(event)
        yield self._extend_block(event)
        if isinstance(event, ToolCall):
            yield from self._stop_block(event, None)
            self._blocks.append(event)
        else:
            self._open.append(event)

    def _close(self, last: Delta | None = None) -> Iterator[Json]:
        if self._open:
            block = type(self._open[0])("".join(piece.text for piece in self._open))
            yield from self._stop_block(block, last)
            self._blocks.append(block)
            self._open = []

    # While these three run, the block's index is `len(self._blocks)`.
    @abstractmethod
    def _start_block(self, first: Event) -> Iterator[Json]: ...

    @abstractmethod
    def _extend_block(self, piece: Event) -> Json: ...

    @abstractmethod
    def _stop_block(self, block: Event, last: Delta | None) -> Iterator[Json]:
        """`last` is given if the reply has ended in it."""

    @abstractmethod
    def _begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def _keep_alive(self) -> Json: ...

    @abstractmethod
    def _end(self, last: Delta) -> Iterator[Json]: ...

    @abstractmethod
    def _result(self, last: Delta) -> Json: ...
