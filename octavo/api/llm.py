"""`LLM`: an engine in the caller's own process."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any, Self, TypeVar

import numpy as np

from octavo.api.arguments import (
    OneOrManyLoras,
    OneOrManyParams,
    adapter_per_prompt,
    as_conversations,
    as_prompts,
    one_per_prompt,
    priority_per_prompt,
)
from octavo.api.beam_search import BeamSearchOutput, BeamSearchParams
from octavo.api.local_engine import LocalEngine
from octavo.api.pooling import OneOrManyPoolingParams, PoolingOptions, pair_jobs, prompt_jobs
from octavo.api.scoring import ScoreCollector
from octavo.calls.likelihood import Loglikelihood, Perplexity, ScoresById, ScoringJob
from octavo.calls.lora import LoRARequest, adapter_of
from octavo.calls.outputs import RequestOutput, request_output
from octavo.calls.pooling import PoolingPlanner
from octavo.calls.pooling_jobs import PoolingJob, requests_of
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
from octavo.calls.prompts import Prompt, RequestBuilder, prompt_text
from octavo.calls.scoring import ScoringPlanner, Text
from octavo.engine.commands import ResetCache, Sleep, UpdateWeights, Wake
from octavo.engine.config import EngineConfig
from octavo.engine.engine import Engine
from octavo.engine.errors import InvalidRequestError, for_each
from octavo.engine.loading.staging import WeightSource, staged
from octavo.engine.pooling import PoolingTask
from octavo.engine.request import Delta, Request
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.versions import WeightVersion, as_label
from octavo.text.chat import ChatOptions, Message
from octavo.text.tokenizer import load_tokenizer

T = TypeVar("T")


class LLM:
    """Generate for many prompts at once, without Ray. `options` are those of `EngineConfig`."""

    def __init__(
        self, model: str | os.PathLike[str], tokenizer: str | None = None, **options: Any
    ) -> None:
        self.config = EngineConfig.from_options(model=model, tokenizer=tokenizer, **options)
        self._tokenizer = load_tokenizer(self.config)
        self._local = LocalEngine(self.config, self._tokenizer)
        self._requests = RequestBuilder(self._tokenizer, self._engine.limits, self.config.seed)
        self._request_ids = map(str, count())

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt] | None = None,
        sampling_params: OneOrManyParams = None,
        *,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        lora_request: OneOrManyLoras = None,
        use_tqdm: bool = True,
        on_result: Callable[[int, RequestOutput], None] | None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """One output per prompt, in order. Bad input raises before any work starts.

        `on_result` gets each output as soon as it is whole, with its prompt's index. Prompts with
        a lower `priority` run first.
        """
        if (prompts is None) == (prompt_token_ids is None):
            raise InvalidRequestError("prompts", "or prompt_token_ids must be given, and not both")
        prompt_list = as_prompts(prompt_token_ids if prompts is None else prompts)
        requests = self._build(prompt_list, sampling_params, lora_request)
        priorities = priority_per_prompt(priority, len(requests))
        for request, own_priority in zip(requests, priorities, strict=True):
            request.priority = own_priority
        outputs = {}

        def finish(index: int, deltas: list[Delta], failure: Exception | None) -> None:
            text = prompt_text(prompt_list[index])
            outputs[index] = request_output(requests[index], deltas, text, self._tokenizer, failure)
            if on_result is not None:
                on_result(index, outputs[index])

        self._local.run(requests, use_tqdm, finish)
        return [outputs[index] for index in range(len(requests))]

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: OneOrManyParams = None,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        lora_request: OneOrManyLoras = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Generate the next message of one conversation, or of each of several."""
        if chat_template_content_format not in ("auto", "string"):  # vLLM's: parts are joined
            raise InvalidRequestError("chat_template_content_format", "must be auto or string")
        options = ChatOptions(
            chat_template,
            add_generation_prompt,
            continue_final_message,
            chat_template_kwargs,
            tools,
        )
        prompts = [self._requests.chat_prompt(each, options) for each in as_conversations(messages)]
        return self.generate(prompts, sampling_params, lora_request=lora_request, use_tqdm=use_tqdm)

    def beam_search(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: BeamSearchParams,
        lora_request: OneOrManyLoras = None,
        use_tqdm: bool = False,
    ) -> list[BeamSearchOutput]:
        if not isinstance(params, BeamSearchParams):
            raise InvalidRequestError("params", "must be BeamSearchParams")
        outputs = self.generate(
            prompts, params.sampling_params(), lora_request=lora_request, use_tqdm=use_tqdm
        )
        return [BeamSearchOutput.of(output, self._tokenizer) for output in outputs]

    def loglikelihood(
        self,
        pairs: Iterable[tuple[Text, Text]],
        *,
        lora_request: LoRARequest | None = None,
        use_tqdm: bool = True,
        on_result: Callable[[int, Loglikelihood], None] | None = None,
    ) -> list[Loglikelihood]:
        """Score each continuation given its context. Either may be text or token ids."""
        planner = ScoringPlanner(
            self._requests, next(self._request_ids), adapter=adapter_of(lora_request)
        )
        jobs = planner.pairs(list(pairs))
        return self._score(jobs, ScoringJob.loglikelihood, use_tqdm, on_result)

    def perplexity(
        self,
        texts: Text | Iterable[Text],
        stride: int | None = None,
        add_bos: bool | None = None,
        *,
        window: int | None = None,
        sources: Text | Iterable[Text] | None = None,
        lora_request: LoRARequest | None = None,
        use_tqdm: bool = True,
    ) -> list[Perplexity]:
        """Score each text, in sliding windows if it is long; for T5, given its source."""
        planner = ScoringPlanner(
            self._requests,
            next(self._request_ids),
            window=window,
            stride=stride,
            add_bos=add_bos,
            adapter=adapter_of(lora_request),
        )
        jobs = planner.texts(as_prompts(texts), None if sources is None else as_prompts(sources))
        return self._score(jobs, ScoringJob.perplexity, use_tqdm)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        pooling_params: OneOrManyPoolingParams = None,
        *,
        truncate_prompt_tokens: int | None = None,
        lora_request: OneOrManyLoras = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        options = PoolingOptions(pooling_params, truncate_prompt_tokens, lora_request)
        jobs = prompt_jobs(self._planner(), "embed", prompts, options)
        return self._pool(jobs, as_embedding, use_tqdm)

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        pooling_params: OneOrManyPoolingParams = None,
        *,
        truncate_prompt_tokens: int | None = None,
        lora_request: OneOrManyLoras = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """For a reward, turn `use_activation` off."""
        options = PoolingOptions(pooling_params, truncate_prompt_tokens, lora_request)
        jobs = prompt_jobs(self._planner(), "classify", prompts, options)
        return self._pool(jobs, as_classification, use_tqdm)

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        pooling_params: OneOrManyPoolingParams = None,
        *,
        truncate_prompt_tokens: int | None = None,
        lora_request: OneOrManyLoras = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """One query for all documents, or one for each. An embedder takes their cosine."""
        options = PoolingOptions(pooling_params, truncate_prompt_tokens, lora_request)
        jobs = pair_jobs(self._planner(), {"queries": queries, "documents": documents}, options)
        return self._pool(jobs, as_score, use_tqdm)

    def encode(
        self,
        prompts: Prompt | Sequence[Prompt],
        pooling_params: OneOrManyPoolingParams = None,
        *,
        pooling_task: PoolingTask | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: OneOrManyLoras = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Any task, by default the model's own, as an array."""
        options = PoolingOptions(pooling_params, truncate_prompt_tokens, lora_request)
        jobs = prompt_jobs(self._planner(), pooling_task, prompts, options)
        return self._pool(jobs, PoolingOutput, use_tqdm)

    @property
    def max_model_len(self) -> int:
        return self._requests.limits.max_model_len

    @property
    def is_encoder_decoder(self) -> bool:
        return self._requests.limits.decoder_start_token_id is not None

    def get_default_sampling_params(self) -> SamplingParams:
        """With the settings of the checkpoint's generation config."""
        return SamplingParams(**self._requests.limits.sampling_defaults)

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer for this model."""
        return self._requests.require_tokenizer("get_tokenizer").pretrained

    def reset_prefix_cache(self) -> bool:
        self._local.execute(ResetCache())
        return True

    def update_weights(self, source: WeightSource, *, version: str | int | None = None) -> str:
        """Replace all weights, from a folder or from named tensors. Returns the version's label.

        A bad update raises `ValueError`, and changes nothing.
        """
        label = as_label("version", version)
        is_shared = self.config.tensor_parallel_size > 1
        with staged(source, is_shared=is_shared) as weights, self._local.turn():
            serial = self._engine.status.version.serial + 1
            self._engine.execute(UpdateWeights(weights, WeightVersion(label, serial)))
        return label

    @property
    def weight_version(self) -> str:
        return self._engine.status.version.label

    def sleep(self, level: int = 1) -> None:
        """Free the KV cache. Level 1 moves the weights to the host, and level 2 discards them."""
        self._local.execute(Sleep(level))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """`tags` may name only "weights", or only "kv_cache"."""
        self._local.execute(Wake.of(tags))

    def is_sleeping(self) -> bool:
        return bool(self._engine.status.asleep)

    def close(self) -> None:
        """Free the weights and the KV cache."""
        self._local.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _engine(self) -> Engine:
        return self._local.engine

    def _planner(self) -> PoolingPlanner:
        return PoolingPlanner(self._requests, next(self._request_ids))

    def _build(
        self, prompts: list[Prompt], params: OneOrManyParams, loras: OneOrManyLoras
    ) -> list[Request]:
        if params is None:
            params = self.get_default_sampling_params()
        all_params = one_per_prompt("sampling_params", params, len(prompts))
        adapters = adapter_per_prompt(loras, len(prompts))
        request_ids = [next(self._request_ids) for _ in prompts]
        return for_each(self._requests.build, request_ids, prompts, all_params, adapters)

    def _score(
        self,
        jobs: list[ScoringJob],
        summarize: Callable[[ScoringJob, ScoresById], T],
        use_tqdm: bool,
        on_result: Callable[[int, T], None] | None = None,
    ) -> list[T]:
        collector = ScoreCollector(jobs, summarize, on_result)
        self._local.run(collector.requests, use_tqdm, collector.add)
        return collector.results()

    def _pool(
        self, jobs: list[PoolingJob], wrap: Callable[[np.ndarray], T], use_tqdm: bool
    ) -> list[PoolingRequestOutput[T]]:
        requests = requests_of(jobs)
        by_id = {}

        def finish(index: int, deltas: list[Delta], failure: Exception | None) -> None:
            by_id[requests[index].request_id] = deltas[0]

        self._local.run(requests, use_tqdm, finish)
        return [job.output(by_id, wrap) for job in jobs]
