"""OpenAI's `choices`. A whole reply is one big delta, so a stream cannot differ from it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b
from itertools import islice

from propcache.api import cached_property  # Python 3.11's holds one lock for all instances

from octavo.calls.logprobs import MAX_PENDING_TOKENS, Logprobs, Position, position_as_json
from octavo.engine.request import Delta, Request
from octavo.engine.scores import TokenScores
from octavo.protocols.http.formats import Json, JsonArray
from octavo.protocols.openai.chat_schemas import ChatBody
from octavo.protocols.openai.logprob_columns import LogprobColumns, label
from octavo.protocols.openai.schemas import CompletionBody, GenerationBody
from octavo.protocols.openai.tools import Toolbox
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
    num_cached_tokens: int = 0

    @cached_property
    def context(self) -> list[int]:
        """As much of the prompt as the text of the next token depends on."""
        token_ids = self.request.prompt_token_ids
        special_ids = self.tokenizer.special_ids if self.tokenizer else set()
        earlier = (i for i in token_ids[:-MAX_PENDING_TOKENS] if i not in special_ids)
        return [*islice(earlier, 1), *token_ids[-MAX_PENDING_TOKENS:]]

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
        columns.add_prompt(self._logprobs(self.request.params.logprobs).entries(), self.echoed_text)
        return columns

    @cached_property
    def facts(self) -> Json:
        """What a choice starts with, if asked."""
        facts = {}
        if self.body.return_token_ids:
            facts["prompt_token_ids"] = JsonArray(self.request.input_token_ids)
        if (top_k := self.body.prompt_logprobs) is not None:
            facts["prompt_logprobs"] = JsonArray(map(position_as_json, self._logprobs(top_k)))
        return facts

    def new_columns(self) -> LogprobColumns:
        skips_special = self.request.params.skip_special_tokens
        skipped_ids = self.tokenizer.special_ids if self.tokenizer and skips_special else set()
        return LogprobColumns(skipped_ids, bool(self.body.return_tokens_as_token_ids))

    def _logprobs(self, top_k: int | None) -> Logprobs:
        assert self.scores is not None  # they come with the first delta of all
        arrays = self.scores.view(0, len(self.scores), top_k or 0)
        return Logprobs(arrays, self.request.prompt_token_ids, 0, self.tokenizer)


class Choice(ABC):
    def __init__(self, body: GenerationBody, prompt: PromptState, index: int) -> None:
        self._body = body
        self._prompt = prompt
        self._index = index
        self._token_ids = list(prompt.context)
        self._first = True

    def render(self, delta: Delta) -> Json:
        start = len(self._token_ids)
        positions: Iterable[Position] = ()
        if delta.scores is not None:
            self._token_ids += delta.token_ids
            logprobs = Logprobs(delta.scores, self._token_ids, start, self._prompt.tokenizer)
            positions = logprobs.entries()
        choice = {
            "index": self._index,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            **self._content(delta, positions),
        }
        if self._body.return_token_ids or self._prompt.tokenizer is None:
            choice["token_ids"] = delta.token_ids
        if self._first:
            choice |= self._prompt.facts
        self._first = False
        return choice

    @abstractmethod
    def _content(self, delta: Delta, positions: Iterable[Position]) -> Json:
        """The text and the logprobs, in the route's own shape."""


class CompletionChoice(Choice):
    _body: CompletionBody
    _columns: LogprobColumns

    def _content(self, delta: Delta, positions: Iterable[Position]) -> Json:
        prompt = self._prompt
        echo = self._first and self._body.echo
        text = prompt.echoed_text + delta.text if echo else delta.text
        if self._body.logprobs is None:
            return {"text": text, "logprobs": None}
        if self._first:
            self._columns = prompt.echoed_logprobs.copy() if echo else prompt.new_columns()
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
        message: Json = {"role": "assistant"} if self._first else {}
        message["content"], finish_reason = delta.text, delta.finish_reason
        logprobs = None
        if self._body.logprobs:
            logprobs = {"content": JsonArray(map(self._position, positions))}
        content = {"delta" if self._body.stream else "message": message, "logprobs": logprobs}
        if self._parser is not None:
            text, parts = self._parser.push(delta.text, is_last=finish_reason is not None)
            message["content"] = text or (None if self._parser.num_calls else "")
            if calls := [self._call(part) for part in parts if self._is_parallel or not part.index]:
                message["tool_calls"] = calls
            if finish_reason == "stop" and self._parser.num_calls:
                return content | {"finish_reason": "tool_calls"}
        return content

    def _call(self, part: CallPart) -> Json:
        call: Json = {"index": part.index} if self._body.stream else {}
        if part.name is None:
            return call | {"function": {"arguments": part.arguments}}
        origin = f"{self._prompt.request.request_id} {self._index} {part.index}"
        return call | {
            "id": f"call_{blake2b(origin.encode(), digest_size=12).hexdigest()}",
            "type": "function",
            "function": {"name": part.name, "arguments": part.arguments},
        }

    def _position(self, position: Position) -> Json:
        entries: list[Json] = [
            {
                "token": label(token_id, entry, bool(self._body.return_tokens_as_token_ids)),
                "logprob": entry.finite,
                "bytes": None if entry.bytes is None else list(entry.bytes),
            }
            for token_id, entry in position.items()
        ]
        best = sorted(entries, key=lambda entry: -entry["logprob"])[: self._body.top_logprobs or 0]
        return {**entries[0], "top_logprobs": best}
