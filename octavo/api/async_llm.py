"""`AsyncLLM`: an engine in its own process, with a stream per request."""

import os
import uuid
import weakref
from asyncio import shield, to_thread
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from octavo.api.arguments import OneOrManyLoras
from octavo.api.pooling import (
    AwaitableList,
    OneOrManyPoolingParams,
    PoolingOptions,
    pair_jobs,
    prompt_jobs,
)
from octavo.calls.async_loop import RunningCall
from octavo.calls.call import Call
from octavo.calls.lora import LoRARequest, adapter_of
from octavo.calls.origin import Origin
from octavo.calls.outputs import RequestOutput, request_output
from octavo.calls.pooling import PoolingPlanner
from octavo.calls.pooling_jobs import PoolingJob, pooled_deltas, requests_of
from octavo.calls.pooling_outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    as_classification,
    as_embedding,
    as_score,
)
from octavo.calls.progress import Progress
from octavo.calls.prompts import Prompt, RequestBuilder, prompt_text
from octavo.engine.commands import (
    CheckWeights,
    Pause,
    PauseMode,
    ResetCache,
    Resume,
    Sleep,
    UpdateWeights,
    Wake,
)
from octavo.engine.config import EngineConfig
from octavo.engine.errors import EngineError, InvalidRequestError
from octavo.engine.pooling import PoolingTask
from octavo.engine.request import Delta, Request
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scheduling.scheduler import Stats
from octavo.engine.versions import WeightVersion, as_label
from octavo.replicas.process.client import EngineClient
from octavo.replicas.process.request_stream import RequestStream
from octavo.text.streams import coalesce
from octavo.text.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from octavo.engine.loading.staging import WeightSource


T = TypeVar("T")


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
        self._serials = count(1)

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        lora_request: LoRARequest | None = None,
        *,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Each output holds everything so far. Closing or cancelling this aborts the request.

        Requests with a lower `priority` run first.
        """
        if request_id is None:
            request_id = uuid.uuid4().hex
        request = await self._build(request_id, prompt, sampling_params, lora_request)
        Origin.of(priority).mark([request])
        so_far: list[Delta] = []
        with self._start(request) as running:
            async for update in running:
                so_far = coalesce(so_far + [delta for _, delta in update.deltas])
                output = request_output(request, so_far, prompt_text(prompt), self._tokenizer)
                if output.finished:
                    break
                yield output
        yield output  # by now its id is free, even if the caller reads no further

    async def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        pooling_params: OneOrManyPoolingParams = None,
        *,
        truncate_prompt_tokens: int | None = None,
        lora_request: OneOrManyLoras = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        options = PoolingOptions(pooling_params, truncate_prompt_tokens, lora_request)
        jobs = await to_thread(prompt_jobs, self._planner(), "embed", prompts, options)
        return await self._pool(jobs, as_embedding)

    async def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        pooling_params: OneOrManyPoolingParams = None,
        *,
        truncate_prompt_tokens: int | None = None,
        lora_request: OneOrManyLoras = None,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        options = PoolingOptions(pooling_params, truncate_prompt_tokens, lora_request)
        jobs = await to_thread(prompt_jobs, self._planner(), "classify", prompts, options)
        return await self._pool(jobs, as_classification)

    async def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        pooling_params: OneOrManyPoolingParams = None,
        *,
        truncate_prompt_tokens: int | None = None,
        lora_request: OneOrManyLoras = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        options = PoolingOptions(pooling_params, truncate_prompt_tokens, lora_request)
        jobs = await to_thread(
            pair_jobs, self._planner(), {"queries": queries, "documents": documents}, options
        )
        return await self._pool(jobs, as_score)

    def encode(
        self,
        prompts: Prompt | Sequence[Prompt],
        pooling_params: OneOrManyPoolingParams = None,
        request_id: str | None = None,
        *,
        pooling_task: PoolingTask | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: OneOrManyLoras = None,
    ) -> AwaitableList[PoolingRequestOutput[PoolingOutput]]:
        """Await the outputs, or iterate over them as in vLLM. `request_id` is only a label."""

        async def run() -> list[PoolingRequestOutput[PoolingOutput]]:
            options = PoolingOptions(pooling_params, truncate_prompt_tokens, lora_request)
            jobs = await to_thread(prompt_jobs, self._planner(), pooling_task, prompts, options)
            outputs = await self._pool(jobs, PoolingOutput)
            return [replace(each, request_id=request_id or each.request_id) for each in outputs]

        return AwaitableList(run)

    async def abort(self, request_id: str) -> None:
        """The request's stream ends with `finish_reason="abort"`. An unknown id is ignored."""
        stream = self._streams.pop(request_id, None)
        if stream is not None:
            stream.abort()

    async def reset_prefix_cache(self) -> bool:
        """Later requests find nothing cached. Those that are running go on."""
        await self._client.control(ResetCache())
        return True

    async def update_weights(
        self, source: "WeightSource", *, version: str | int | None = None
    ) -> str:
        """Like `LLM`'s. Running requests finish on the old weights, and new ones wait.

        Once the tensors have been copied, the update goes on even if this is cancelled.
        """
        from octavo.engine.loading.staging import staged  # only this needs torch

        label = as_label("version", version)
        staging = ExitStack()
        weights = await to_thread(staging.enter_context, staged(source, is_shared=True))

        async def commit() -> None:
            with staging:
                await self._client.control(CheckWeights(weights))  # a bad one holds up no request
                new_version = WeightVersion(label, next(self._serials))
                await self._client.control(UpdateWeights(weights, new_version))

        await shield(commit())
        return label

    @property
    def weight_version(self) -> str:
        return self._client.status.version.label

    async def sleep(self, level: int = 1) -> None:
        """Like `LLM`'s. Running requests finish first."""
        await self._client.control(Sleep(level))

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await self._client.control(Wake.of(tags))

    async def is_sleeping(self) -> bool:
        return bool(self._client.status.asleep)

    async def pause_generation(
        self, *, mode: PauseMode = "abort", clear_cache: bool = True
    ) -> None:
        """Running requests are ended by `abort`, finished by `wait`, and frozen by `keep`."""
        await self._client.control(Pause(mode, clear_cache))

    async def resume_generation(self) -> None:
        await self._client.control(Resume())

    async def is_paused(self) -> bool:
        return self._client.status.pause is not None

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

    def _planner(self) -> PoolingPlanner:
        return PoolingPlanner(self._requests, uuid.uuid4().hex)

    async def _pool(
        self, jobs: list[PoolingJob], wrap: Callable[[np.ndarray], T]
    ) -> list[PoolingRequestOutput[T]]:
        requests = requests_of(jobs)
        Origin.of().mark(requests)

        @contextmanager
        def open_sender(request: Request) -> Iterator[_SingleAttempt]:
            with self._client.submit(request) as stream:
                yield _SingleAttempt(stream)

        with RunningCall(Call(requests), open_sender) as running:
            deltas = pooled_deltas(requests, await running.whole())
        return [job.output(deltas, wrap) for job in jobs]

    async def _build(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | None,
        lora_request: LoRARequest | None,
    ) -> Request:
        params = params or SamplingParams(**self._client.limits.sampling_defaults)
        adapter = None if lora_request is None else await to_thread(adapter_of, lora_request)
        if isinstance(params, SamplingParams) and params.structured_outputs:
            # Compiled off the loop. `build` then finds the result in a cache.
            await to_thread(self._requests.check_structure, replace(params))
        if request_id in self._streams:
            raise InvalidRequestError("request_id", f"{request_id!r} is already running")
        return self._requests.build(request_id, prompt, params, adapter)

    @contextmanager
    def _start(self, request: Request) -> Iterator[RunningCall]:
        """The request is submitted at once, so that `abort` can always find it."""
        request_id = request.request_id
        with self._client.submit(request) as stream:
            self._streams[request_id] = stream
            sender = _SingleAttempt(stream)
            try:
                with RunningCall(Call([request]), lambda _: nullcontext(sender)) as running:
                    yield running
            except InvalidRequestError as error:
                # Its grammar could not be followed. `AsyncLLM` promises `EngineError` in a stream.
                raise EngineError(str(error)) from None
            finally:
                if self._streams.get(request_id) is stream:  # after `abort`, it may be another's
                    del self._streams[request_id]


class _SingleAttempt:
    """The `Sender` of a request that is already submitted. There is no other engine to retry on."""

    def __init__(self, stream: RequestStream) -> None:
        self._stream = stream

    async def send(self, request: Request) -> AsyncGenerator[Progress, None]:
        async for deltas in self._stream:
            yield Progress.local(deltas)

    async def recover(self, error: EngineError) -> None:
        raise error
