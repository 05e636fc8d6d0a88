"""OpenAI's `choices`. A whole reply is one big delta, so a stream cannot differ from it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import starmap

from propcache.api import cached_property  # Python 3.11's holds one lock for all instances

from octavo.calls.chat import MessageReader
from octavo.calls.logprobs import Logprobs, Position, position_as_json
from octavo.calls.streamed_logprobs import StreamedLogprobs, decoding_context, most_likely
from octavo.engine.request import Delta, Request
from octavo.engine.scores import TokenScores
from octavo.engine.versions import VersionHistory
from octavo.protocols.http.formats import Json, JsonArray
from octavo.protocols.openai.chat_schemas import ChatBody
from octavo.protocols.openai.logprob_columns import LogprobColumns, label
from octavo.protocols.openai.schemas import CompletionBody, GenerationBody
from octavo.protocols.openai.versions import version_fields
from octavo.text.parsers.events import Content, Reasoning, ToolCall
from octavo.text.tokenizer import Tokenizer


@dataclass
class PromptState:
    """What the choices of one prompt share. Each part is made once, however many they are."""

    body: GenerationBody
    request: Request
    text: str | None
    tokenizer: Tokenizer | None  # None if the request wants no text
    scores: TokenScores | None = None

    @cached_property
    def context(self) -> list[int]:
        return decoding_context(self.request.prompt_token_ids, self.tokenizer)

    @cached_property
    def echoed_text(self) -> str:
        params = self.request.params
        if self.tokenizer is None:
            return ""
        if self.text is not None and params.truncate_prompt_tokens is None:
            return self.text
        return self.tokenizer.decode(self.request.prompt_token_ids, params.skip_special_tokens)

    @cached_property
    def echoed_logprobs(self) -> LogprobColumns:
        columns = self.new_columns()
        logprobs = self._logprobs(self.request.params.logprobs)
        columns.add_prompt(logprobs.entries(), self.echoed_text)
        return columns

    @cached_property
    def reply_fields(self) -> Json:
        """vLLM's fields about the prompt, if the request asks for them."""
        fields = {}
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = JsonArray(self.request.input_token_ids)
        if self.body.prompt_logprobs is not None:
            logprobs = self._logprobs(self.body.prompt_logprobs)
            fields["prompt_logprobs"] = JsonArray(map(position_as_json, logprobs))
        return fields

    def new_columns(self) -> LogprobColumns:
        skipped_ids: set[int] = set()
        if self.tokenizer is not None and self.request.params.skip_special_tokens:
            skipped_ids = self.tokenizer.special_ids
        return LogprobColumns(skipped_ids, bool(self.body.return_tokens_as_token_ids))

    def _logprobs(self, top_k: int | None) -> Logprobs:
        assert self.scores is not None  # they come with the request's first delta
        arrays = self.scores.view(0, len(self.scores), top_k or 0)
        return Logprobs(arrays, self.request.prompt_token_ids, 0, self.tokenizer)


class Choice(ABC):
    """Renders one sample's deltas, in order."""

    def __init__(self, body: GenerationBody, prompt: PromptState, index: int) -> None:
        self._body = body
        self._prompt = prompt
        self._index = index
        self._logprobs = StreamedLogprobs(prompt.context, prompt.tokenizer)
        self._versions = VersionHistory()
        self._is_first = True

    def render(self, delta: Delta) -> Json:
        positions = self._logprobs.push(delta)
        choice = {
            "index": self._index,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            **self._content(delta, positions),
        }
        if self._body.return_token_ids or self._prompt.tokenizer is None:
            choice["token_ids"] = delta.token_ids
        choice |= version_fields(self._versions, delta)
        if self._is_first:
            choice |= self._prompt.reply_fields
        self._is_first = False
        return choice

    @abstractmethod
    def _content(self, delta: Delta, positions: Iterable[Position]) -> Json:
        """The text and the logprobs, in the route's own shape."""


class CompletionChoice(Choice):
    _body: CompletionBody
    _columns: LogprobColumns

    def _content(self, delta: Delta, positions: Iterable[Position]) -> Json:
        prompt = self._prompt
        echoes = self._is_first and self._body.echo
        text = prompt.echoed_text + delta.text if echoes else delta.text
        if self._body.logprobs is None:
            return {"text": text, "logprobs": None}
        if self._is_first:
            self._columns = prompt.echoed_logprobs.copy() if echoes else prompt.new_columns()
        self._columns.add(positions)
        return {"text": text, "logprobs": self._columns.take()}


class ChatChoice(Choice):
    _body: ChatBody

    def __init__(
        self, body: ChatBody, prompt: PromptState, index: int, reader: MessageReader
    ) -> None:
        super().__init__(body, prompt, index)
        self._reader = reader

    def _content(self, delta: Delta, positions: Iterable[Position]) -> Json:
        message: Json = {"role": "assistant"} if self._is_first else {}
        message_key = "delta" if self._body.stream else "message"
        content: Json = {message_key: message, "logprobs": None}
        if self._body.logprobs:
            content["logprobs"] = {"content": JsonArray(map(self._position, positions))}
        reader = self._reader
        first_call = reader.num_calls
        events = reader.push(delta)
        text = "".join(event.text for event in events if isinstance(event, Content))
        reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
        calls = [event for event in events if isinstance(event, ToolCall)]

        may_be_null = reader.num_calls or (reader.has_reasoned and not self._body.stream)
        message["content"] = None if may_be_null and not text else text
        if reasoning:  # vLLM's name, and SGLang's
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = list(starmap(self._tool_call, enumerate(calls, first_call)))
        if reader.num_calls and delta.finish_reason == "stop":
            content["finish_reason"] = "tool_calls"
        return content

    def _tool_call(self, index: int, call: ToolCall) -> Json:
        place = {"index": index} if self._body.stream else {}
        function = {"name": call.name, "arguments": call.arguments}
        return place | {"id": call.id, "type": "function", "function": function}

    def _position(self, position: Position) -> Json:
        as_token_ids = bool(self._body.return_tokens_as_token_ids)
        entries = {
            token_id: {
                "token": label(token_id, entry, as_token_ids),
                "logprob": entry.finite,
                "bytes": None if entry.bytes is None else list(entry.bytes),
            }
            for token_id, entry in position.items()
        }
        actual = next(iter(entries.values()))
        top_ids = most_likely(position, self._body.top_logprobs or 0)
        return {**actual, "top_logprobs": [entries[token_id] for token_id in top_ids]}
