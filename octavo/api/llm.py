"""`LLM`: an engine in the caller's own process."""

import logging
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import count
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

from tqdm.auto import tqdm

from octavo.api.beam_search import BeamSearchOutput, BeamSearchParams
from octavo.calls.likelihood import Loglikelihood, Perplexity
from octavo.calls.lora import LoRARequest, adapter_of
from octavo.calls.outputs import OutputBuilder, RequestOutput
from octavo.calls.prompts import Prompt, RequestBuilder, prompt_text
from octavo.calls.scoring import Results, ScoringJob, ScoringPlanner, Text
from octavo.engine.config import EngineConfig
from octavo.engine.engine import Engine
from octavo.engine.errors import EngineError, InvalidRequestError, for_each
from octavo.engine.request import Request
from octavo.engine.runtime.memory import release_memory
from octavo.engine.sampling_params import SamplingParams
from octavo.text.chat import ChatOptions, Message
from octavo.text.streams import TextStream
from octavo.text.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from octavo.text.grammars import Grammars

logger = logging.getLogger("octavo")

OneOrManyParams = SamplingParams | Sequence[SamplingParams] | None
OneOrManyLoras = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """Generate for many prompts at once, without Ray. `options` are those of `EngineConfig`."""

    def __init__(
        self, model: str | os.PathLike[str], tokenizer: str | None = None, **options: Any
    ) -> None:
        self.config = EngineConfig.from_options(model=model, tokenizer=tokenizer, **options)
        self._tokenizer = load_tokenizer(self.config)
        self._open_engine: Engine | None = Engine(self.config)
        self._requests = RequestBuilder(self._tokenizer, self._engine.limits, self.config.seed)
        self._request_ids = map(str, count())
        self._lock = threading.Lock()  # calls from several threads take turns

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt] | None = None,
        sampling_params: OneOrManyParams = None,
        *,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        lora_request: OneOrManyLoras = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """One output per prompt, in order. Bad input raises before any work starts."""
        if (prompts is None) == (prompt_token_ids is None):
            raise InvalidRequestError("prompts", "or prompt_token_ids must be given, and not both")
        prompt_list = _as_list(prompt_token_ids if prompts is None else prompts)
        requests = self._build(prompt_list, sampling_params, lora_request)
        builders = {
            request.request_id: OutputBuilder(request, prompt_text(prompt), self._tokenizer)
            for request, prompt in zip(requests, prompt_list, strict=True)
        }
        self._run(requests, builders, use_tqdm)
        return [builder.build() for builder in builders.values()]

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: OneOrManyParams = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        lora_request: OneOrManyLoras = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Generate the next message of one conversation, or of each of several."""
        several = isinstance(messages, list | tuple) and any(
            isinstance(each, list | tuple) for each in messages
        )
        conversations: Any = messages if several else [messages]
        options = ChatOptions(
            chat_template,
            add_generation_prompt,
            continue_final_message,
            chat_template_kwargs,
            tools,
        )
        prompts = [self._requests.chat_prompt(each, options) for each in conversations]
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
    ) -> list[Loglikelihood]:
        """Score each continuation given its context. Either may be text or token ids."""
        planner = ScoringPlanner(
            self._requests, next(self._request_ids), adapter=adapter_of(lora_request)
        )
        jobs = planner.pairs(list(pairs))
        results = self._score(jobs, use_tqdm)
        return [job.loglikelihood(results) for job in jobs]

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
        jobs = planner.texts(_as_list(texts), None if sources is None else _as_list(sources))
        results = self._score(jobs, use_tqdm)
        return [job.perplexity(results) for job in jobs]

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
        with self._lock:
            self._engine.scheduler.reset_prefix_cache()
        return True

    def close(self) -> None:
        """Free the weights and the KV cache."""
        with self._lock:
            if self._open_engine is not None:
                self._open_engine.close()
            self._open_engine = None
        release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _engine(self) -> Engine:
        if self._open_engine is None:
            raise EngineError("this LLM is closed")
        return self._open_engine

    @cached_property
    def _grammars(self) -> "Grammars":
        from octavo.text.grammars import Grammars  # llguidance is needed only from here on

        tokenizer = self._requests.require_tokenizer("structured_outputs")
        return Grammars(tokenizer.as_json(), self._requests.limits)

    def _build(
        self, prompts: list[Prompt], params: OneOrManyParams, loras: OneOrManyLoras
    ) -> list[Request]:
        each_params = _one_each(
            "sampling_params",
            self.get_default_sampling_params() if params is None else params,
            prompts,
        )
        each_lora = _one_each("lora_request", loras, prompts)
        adapters = {key: adapter_of(lora) for key, lora in {id(x): x for x in each_lora}.items()}
        request_ids = [next(self._request_ids) for _ in prompts]
        each_adapter = [adapters[id(lora)] for lora in each_lora]
        return for_each(self._requests.build, request_ids, prompts, each_params, each_adapter)

    def _score(self, jobs: list[ScoringJob], use_tqdm: bool) -> Results:
        # Sorted, so that a shared prefix is used up before it can be evicted.
        requests = sorted(
            (request for job in jobs for request in job.requests),
            key=lambda request: (request.encoder_token_ids, request.prompt_token_ids),
        )
        builders = {request.request_id: OutputBuilder(request, None, None) for request in requests}
        self._run(requests, builders, use_tqdm)
        scored = {name: builder.build().prompt_logprobs for name, builder in builders.items()}
        return {name: None if each is None else each.arrays for name, each in scored.items()}

    def _run(
        self, requests: list[Request], builders: dict[str, OutputBuilder], use_tqdm: bool
    ) -> None:
        with self._lock, tqdm(total=len(requests), unit="prompt", disable=not use_tqdm) as progress:
            engine = self._engine
            streams = {
                r.request_id: TextStream(r, self._tokenizer, engine.scheduler.abort)
                for r in requests
            }
            try:
                for request in requests:
                    params = request.params
                    guide = self._grammars.guide(params) if params.structured_outputs else None
                    engine.scheduler.add(request, guide)
                while engine.scheduler.has_work:
                    for delta in engine.step():
                        stream = streams[delta.request_id]
                        if stream.push(delta):
                            builders[delta.request_id].add([delta])
                            progress.update(not stream.unfinished)
                        if delta.error:
                            logger.warning(
                                "request %s failed: %s", delta.request_id, delta.failure()
                            )
            except BaseException:  # Ctrl-C too: the LLM stays usable
                engine.reset()
                raise


def _one_each(param: str, given: Any, prompts: list[Prompt]) -> Sequence[Any]:
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [given] * len(prompts)
    if len(given) != len(prompts):
        raise InvalidRequestError(param, f"has {len(given)} entries for {len(prompts)} prompts")
    return given


def _as_list(prompts: Any) -> list[Any]:
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts)
    return [items] if items and isinstance(items[0], Integral) else items
