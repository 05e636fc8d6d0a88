"""Runs a call's requests and sends the result, whole or as server-sent events."""

import json
import time
import uuid
from asyncio import to_thread
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from octavo.cluster.generation import Generation, Update
from octavo.cluster.http.choices import ChatChoice, Choice, CompletionChoice, Json, PromptState
from octavo.cluster.http.errors import describe_error
from octavo.cluster.http.schemas import ChatBody, CompletionBody, StreamOptions
from octavo.cluster.served_model import ServedModel
from octavo.engine.request import Delta, Request

_INLINE_POSITIONS = 64


class Reply:
    def __init__(self, model: ServedModel, body: CompletionBody | ChatBody) -> None:
        chat = isinstance(body, ChatBody)
        self.id = f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._model = model
        self._body = body
        self._options = body.stream_options or StreamOptions()
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = {
            "id": self.id,
            "object": chat_object if chat else "text_completion",
            "created": int(time.time()),
            "model": model.name,
        }
        self._prompts: list[PromptState] = []
        self._choices: dict[int, Choice] = {}
        self._num_generated = 0

    def add(self, request: Request, text: str | None) -> None:
        tokenizer = self._model.tokenizer if request.params.detokenize else None
        self._prompts.append(PromptState(self._body, request, text, tokenizer))

    async def send(self) -> Response:
        generation = self._model.start([prompt.request for prompt in self._prompts])
        try:
            # Even a stream waits for its first tokens, so that an early error has a real status.
            update = await (anext(generation) if self._body.stream else generation.whole())
        except BaseException:
            generation.cancel()
            raise
        headers = {"x-octavo-replica": ",".join(sorted(generation.replicas))}
        if self._body.stream:
            return _EventStream(self._events(update, generation), generation, headers)
        content = await self._written(self._whole, update)
        return Response(content, media_type="application/json", headers=headers)

    async def _written(self, write: Callable[[Update], str], update: Update) -> str:
        """Spelling many logprobs takes long enough to stall other streams, so it gets a thread."""
        positions = sum(len(delta.scores or ()) for _, delta in update)
        positions += sum(
            len(self._prompts[index].scores or delta.prompt_scores or ())
            for index, delta in update
            if self._choice_index(index, delta) not in self._choices
        )
        return write(update) if positions < _INLINE_POSITIONS else await to_thread(write, update)

    def _whole(self, update: Update) -> str:
        choices = sorted(self._render(update), key=lambda choice: choice["index"])
        return _dump(self._envelope | {"choices": choices, "usage": self._usage()})

    async def _events(self, first: Update, generation: Generation) -> AsyncIterator[str]:
        try:
            yield await self._written(self._chunks, first)
            async for update in generation:
                yield await self._written(self._chunks, update)
            if self._options.include_usage:
                yield _event(self._envelope | {"choices": [], "usage": self._usage()})
        except Exception as error:  # the status has been sent, but the body must not just stop
            yield _event(describe_error(error)[1])
        yield "data: [DONE]\n\n"

    def _chunks(self, update: Update) -> str:
        choices, options = self._render(update), self._options
        usage = {"usage": self._usage() if options.continuous_usage_stats else None}
        envelope = self._envelope | usage if options.include_usage else self._envelope
        return "".join(_event(envelope | {"choices": [choice]}) for choice in choices)

    def _render(self, update: Update) -> list[Json]:
        choices = []
        for prompt_index, delta in update:
            prompt = self._prompts[prompt_index]
            if delta.index == 0:
                prompt.scores = prompt.scores or delta.prompt_scores
                prompt.num_cached_tokens = delta.num_cached_tokens
            index = self._choice_index(prompt_index, delta)
            if index not in self._choices:
                self._choices[index] = self._new_choice(prompt, index)
            choices.append(self._choices[index].render(delta))
            self._num_generated += len(delta.token_ids)
        return choices

    def _choice_index(self, prompt_index: int, delta: Delta) -> int:
        return prompt_index * self._prompts[prompt_index].request.params.n + delta.index

    def _new_choice(self, prompt: PromptState, index: int) -> Choice:
        if isinstance(self._body, ChatBody):
            return ChatChoice(self._body, prompt, index)
        return CompletionChoice(self._body, prompt, index)

    def _usage(self) -> Json:
        num_prompt = sum(len(prompt.request.input_token_ids) for prompt in self._prompts)
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": self._num_generated,
            "total_tokens": num_prompt + self._num_generated,
            "prompt_tokens_details": {
                "cached_tokens": sum(p.num_cached_tokens for p in self._prompts)
            },
        }


class _EventStream(StreamingResponse):
    def __init__(
        self, events: AsyncIterator[str], generation: Generation, headers: dict[str, str]
    ) -> None:
        super().__init__(
            events, headers=headers | {"cache-control": "no-cache"}, media_type="text/event-stream"
        )
        self._generation = generation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Not in the generator, whose `finally` never runs if the client leaves before it starts.
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._generation.cancel()


def _event(content: Json) -> str:
    return f"data: {_dump(content)}\n\n"


def _dump(content: Any) -> str:
    # ASCII only: some clients also split lines at U+2028 and U+0085.
    return json.dumps(content, allow_nan=False, separators=(",", ":"))
