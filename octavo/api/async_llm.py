"""`AsyncLLM`: an engine in its own process, with a stream per request."""

import os
import uuid
import weakref
from asyncio import to_thread
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any, Self

from octavo.calls.lora import LoRARequest, adapter_of
from octavo.calls.outputs import OutputBuilder, RequestOutput
from octavo.calls.prompts import Prompt, RequestBuilder, prompt_text
from octavo.engine.config import EngineConfig
from octavo.engine.errors import EngineError, InvalidRequestError
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scheduling.scheduler import Stats
from octavo.replicas.process.client import EngineClient, RequestStream
from octavo.text.tokenizer import load_tokenizer


class AsyncLLM:
    """Takes the same options as `LLM`. The constructor returns once the engine is ready."""

    def __init__(
        self, model: str | os.PathLike[str], tokenizer: str | None = None, **options: Any
    ) -> None:
        self.config = EngineConfig.from_options(model=model, tokenizer=tokenizer, **options)
        self._tokenizer = load_tokenizer(self.config)
        self._client = EngineClient(self.config, self._tokenizer)
        self._close = weakref.finalize(self, self._client.close)
        self._requests = RequestBuilder(self._tokenizer, self._client.limits, self.config.seed)
        self._streams: dict[str, RequestStream] = {}

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Each output holds everything so far. Closing or cancelling this aborts the request."""
        request_id = uuid.uuid4().hex if request_id is None else request_id
        params = sampling_params or SamplingParams(**self._client.limits.sampling_defaults)
        adapter = None if lora_request is None else await to_thread(adapter_of, lora_request)
        if isinstance(params, SamplingParams) and params.structured_outputs:
            await to_thread(self._requests.check_structure, replace(params))  # then cached
        if request_id in self._streams:
            raise InvalidRequestError("request_id", f"{request_id!r} is already running")
        request = self._requests.build(request_id, prompt, params, adapter)
        builder = OutputBuilder(request, prompt_text(prompt), self._tokenizer)
        with self._client.submit(request) as stream:
            self._streams[request_id] = stream
            try:
                async for deltas in stream:
                    builder.add(deltas)
                    output = builder.build()
                    if output.error is not None:
                        raise EngineError(output.error)
                    if output.finished:
                        break
                    yield output
            finally:
                if self._streams.get(request_id) is stream:
                    del self._streams[request_id]
        yield output  # by now its id is free, even if the caller reads no further

    async def abort(self, request_id: str) -> None:
        """The request's stream ends with `finish_reason="abort"`. An unknown id is ignored."""
        if stream := self._streams.pop(request_id, None):
            stream.abort()

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer for this model."""
        return self._requests.require_tokenizer("get_tokenizer").pretrained

    def stats(self) -> Stats:
        """The engine's counters after its latest step."""
        return self._client.stats

    def close(self) -> None:
        """End the engine's process. Requests still running raise `EngineError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()
