"""OpenAI's `choices`. A whole reply is one big delta, so a stream cannot differ from it."""

import codecs
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import Any

from octavo.cluster.http.chat_schemas import ChatBody
from octavo.cluster.http.schemas import CompletionBody, GenerationBody
from octavo.cluster.http.tool_calls import CallPart
from octavo.cluster.http.tools import Toolbox
from octavo.engine.request import Delta, Request
from octavo.engine.scores import TokenScores
from octavo.replicas.logprobs import Logprob, Logprobs, Position
from octavo.replicas.tokenizer import Tokenizer

Json = dict[str, Any]


@dataclass
class PromptState:
    """What the choices of one prompt share."""

    body: GenerationBody
    request: Request
    text: str | None
    tokenizer: Tokenizer | None  # None if the request wants no text
    scores: TokenScores | None = None
    num_cached_tokens: int = 0

    @cached_property
    def echoed(self) -> list[Position]:
        return self._logprobs(self.request.params.logprobs).entries()

    @cached_property
    def prompt_logprobs(self) -> list[Json | None]:
        return self._logprobs(self.body.prompt_logprobs).to_json()

    def _logprobs(self, top_k: int | None) -> Logprobs:
        assert self.scores is not None  # they come with the first delta of all
        arrays = self.scores.view(0, len(self.scores), top_k or 0)
        return Logprobs(arrays, self.request.prompt_token_ids, 0, self.tokenizer)


class Choice(ABC):
    def __init__(self, body: GenerationBody, prompt: PromptState, index: int) -> None:
        self._body = body
        self._prompt = prompt
        self._index = index
        self._token_ids = list(prompt.request.prompt_token_ids)
        self._first = True

    def render(self, delta: Delta) -> Json:
        start = len(self._token_ids)
        self._token_ids += delta.token_ids
        positions = []
        if delta.scores is not None:
            positions = Logprobs(
                delta.scores, self._token_ids, start, self._prompt.tokenizer
            ).entries()
        choice = {
            "index": self._index,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            **self._content(delta, positions),
        }
        body = self._body
        if body.return_token_ids or self._prompt.tokenizer is None:
            choice["token_ids"] = delta.token_ids
        if self._first and body.return_token_ids:
            choice["prompt_token_ids"] = self._prompt.request.input_token_ids
        if self._first and body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._prompt.prompt_logprobs
        self._first = False
        return choice

    @abstractmethod
    def _content(self, delta: Delta, positions: list[Position]) -> Json:
        """The text and the logprobs, in the route's own shape."""

    def _label(self, token_id: int, entry: Logprob) -> str:
        if self._body.return_tokens_as_token_ids or entry.decoded_token is None:
            return f"token_id:{token_id}"
        return entry.decoded_token


class CompletionChoice(Choice):
    _body: CompletionBody

    def __init__(self, body: CompletionBody, prompt: PromptState, index: int) -> None:
        super().__init__(body, prompt, index)
        self._offset = 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def _content(self, delta: Delta, positions: list[Position]) -> Json:
        echo = self._first and self._body.echo
        echoed = self._prompt_text() if echo else ""
        if self._body.logprobs is None:
            return {"text": echoed + delta.text, "logprobs": None}

        prompt = self._prompt.echoed if echo else []
        offsets = [min(self._next_offset(position, echoed), len(echoed)) for position in prompt]
        if echo:  # a tokenizer may have normalised the prompt's text
            self._offset = len(echoed)
        offsets += [self._next_offset(position, "") for position in positions]
        tops: list[Any] = [
            {self._label(token_id, entry): entry.finite for token_id, entry in position.items()}
            for position in prompt + positions
        ]
        tokens = [next(iter(top)) for top in tops]
        values = [top[token] for top, token in zip(tops, tokens, strict=True)]
        if echo:
            values[0] = tops[0] = None
        logprobs = {
            "tokens": tokens,
            "token_logprobs": values,
            "top_logprobs": tops,
            "text_offset": offsets,
        }
        return {"text": echoed + delta.text, "logprobs": logprobs}

    def _prompt_text(self) -> str:
        prompt = self._prompt
        params = prompt.request.params
        if prompt.tokenizer is None:
            return ""
        if prompt.text is not None and params.truncate_prompt_tokens is None:
            return prompt.text
        return prompt.tokenizer.decode(prompt.request.prompt_token_ids, params.skip_special_tokens)

    def _next_offset(self, position: Position, echoed: str) -> int:
        """Where the token starts in the choice's text. The tokens of a character share a place."""
        offset = self._offset
        token_id, entry = next(iter(position.items()))
        tokenizer = self._prompt.tokenizer
        if tokenizer is not None and entry.bytes is not None:
            text = self._characters.decode(entry.bytes)
            skipped = (
                self._prompt.request.params.skip_special_tokens
                and token_id in tokenizer.special_ids
            )
            if not skipped or echoed.startswith(text, offset):
                self._offset += len(text)
        return offset


class ChatChoice(Choice):
    _body: ChatBody

    def __init__(
        self, body: ChatBody, prompt: PromptState, index: int, toolbox: Toolbox | None
    ) -> None:
        super().__init__(body, prompt, index)
        self._parser = None if toolbox is None else toolbox.parser()
        self._is_parallel = toolbox is not None and toolbox.is_parallel

    def _content(self, delta: Delta, positions: list[Position]) -> Json:
        message: Json = {"role": "assistant"} if self._first else {}
        message["content"], finish_reason = delta.text, delta.finish_reason
        logprobs = (
            {"content": list(map(self._position, positions))} if self._body.logprobs else None
        )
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
                "token": self._label(token_id, entry),
                "logprob": entry.finite,
                "bytes": None if entry.bytes is None else list(entry.bytes),
            }
            for token_id, entry in position.items()
        ]
        best = sorted(entries, key=lambda entry: -entry["logprob"])[: self._body.top_logprobs or 0]
        return {**entries[0], "top_logprobs": best}
