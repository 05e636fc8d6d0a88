"""OpenAI's `choices`. A whole reply is one big delta, so a stream cannot differ from it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b

from propcache.api import cached_property  # Python 3.11's holds one lock for all instances

from octavo.calls.logprobs import Logprobs, Position, position_as_json
from octavo.calls.streamed_logprobs import StreamedLogprobs, decoding_context, most_likely
from octavo.calls.tools import Toolbox
from octavo.engine.request import Delta, Request
from octavo.engine.scores import TokenScores
from octavo.engine.versions import VersionHistory
from octavo.protocols.http.formats import Json, JsonArray
from octavo.protocols.openai.chat_schemas import ChatBody
from octavo.protocols.openai.logprob_columns import LogprobColumns, label
from octavo.protocols.openai.schemas import CompletionBody, GenerationBody
from octavo.text.parsers.tool_calls import CallPart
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
        choice |= self._versions.reply_fields(delta)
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
        self, body: ChatBody, prompt: PromptState, index: int, toolbox: Toolbox | None
    ) -> None:
        super().__init__(body, prompt, index)
        self._parser = None if toolbox is None else toolbox.parser()
        self._is_parallel = toolbox is not None and toolbox.is_parallel

    def _content(self, delta: Delta, positions: Iterable[Position]) -> Json:
        message: Json = {"role": "assistant"} if self._is_first else {}
        message_key = "delta" if self._body.stream else "message"
        content: Json = {message_key: message, "logprobs": None}
        if self._body.logprobs:
            content["logprobs"] = {"content": JsonArray(map(self._position, positions))}
        if self._parser is None:
            message["content"] = delta.text
            return content

        text, parts = self._parser.push(delta.text, is_last=delta.finish_reason is not None)
        has_called = self._parser.num_calls > 0
        message["content"] = None if has_called and not text else text
        if not self._is_parallel:
            parts = [part for part in parts if part.index == 0]
        if parts:
            message["tool_calls"] = [self._tool_call(part) for part in parts]
        if has_called and delta.finish_reason == "stop":
            content["finish_reason"] = "tool_calls"
        return content

    def _tool_call(self, part: CallPart) -> Json:
        call: Json = {"index": part.index} if self._body.stream else {}
        if part.name is None:
            return call | {"function": {"arguments": part.arguments}}
        # Not random, so that a batch job writes the same file on every run.
        origin = f"{self._prompt.request.request_id} {self._index} {part.index}"
        digest = blake2b(origin.encode(), digest_size=12).hexdigest()
        return call | {
            "id": f"call_{digest}",
            "type": "function",
            "function": {"name": part.name, "arguments": part.arguments},
        }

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
