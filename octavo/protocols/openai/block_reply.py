"""The reply to a translated chat, as blocks: reasoning, text or a call."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from octavo.calls.call import Update, Usage
from octavo.calls.chat import MessageReader
from octavo.calls.prompts import RequestBuilder
from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError
from octavo.engine.request import Delta
from octavo.engine.versions import StreamVersions
from octavo.protocols.http.formats import Json
from octavo.protocols.openai.translated import TranslatedBody
from octavo.text.parsers.events import Content, Event, Reasoning, ToolCall

_KEEP_ALIVE_S = 10  # a call is held until it is whole, and clients give up on a silent stream


def emptied(block: Json, keys: Iterable[str]) -> Json:
    """As a stream opens it. Clients append the deltas to these texts, lists and objects."""
    return block | {key: type(block[key])() for key in keys}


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
