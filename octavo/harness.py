"""Importing this registers the `octavo` backend of lm-evaluation-harness.

It tokenizes and truncates as the harness's `hf` backend does, so the two agree per sample.
"""

import json
import logging
from collections.abc import Callable
from functools import cache, partial
from itertools import takewhile
from typing import Any

import lm_eval.models  # noqa: F401  (the harness registers its own backends only if it has none)
import torch
from jinja2 import TemplateError
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from octavo.api.llm import LLM
from octavo.calls.likelihood import Loglikelihood
from octavo.calls.outputs import RequestOutput
from octavo.engine.config import unknown_option_message
from octavo.engine.errors import ConfigError, EngineError
from octavo.engine.sampling_params import VLLM_ONLY, SamplingParams

logger = logging.getLogger("octavo")

_Pair = tuple[list[int], list[int]]  # a context and its continuation


@register_model("octavo")
class OctavoLM(TemplateLM):
    """`options` are `LLM`'s. The engine batches by itself, so batch sizes have no effect.

    Each request goes to the harness's cache as it finishes, so an interrupted run keeps its work.
    """

    def __init__(
        self,
        pretrained: str | None = None,
        *,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        chat_template_args: dict[str, Any] | str | None = None,
        device: str = "auto",
        batch_size: Any = None,
        max_batch_size: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if pretrained is None:
            raise ConfigError("name the model, as in --model_args pretrained=openai-community/gpt2")
        if enable_thinking and think_end_token is None:
            raise ConfigError("enable_thinking needs think_end_token, such as </think>")
        self.enable_thinking = enable_thinking
        self.chat_template_args = _as_mapping("chat_template_args", chat_template_args)
        if enable_thinking is not None:
            self.chat_template_args["enable_thinking"] = enable_thinking

        if device == "cuda:0" and not torch.cuda.is_available():  # the harness's own default
            device = "cpu"
        options.setdefault("max_model_len", max_length)
        self.llm = LLM(pretrained, device=device, **options)
        self.tokenizer: Any = self.llm.get_tokenizer()
        self.backend = "seq2seq" if self.llm.is_encoder_decoder else "causal"
        self.max_length = self.llm.max_model_len
        self.max_gen_toks = max_gen_toks
        self._add_bos = add_bos_token
        candidates = (prefix_token_id, self.tokenizer.bos_token_id, self.tokenizer.eos_token_id)
        self._prefix_token_id = next(token_id for token_id in candidates if token_id is not None)
        self._prefix = self.tokenizer.decode(self._prefix_token_id)
        self._added_ids: dict[str, int] = self.tokenizer.get_added_vocab()
        self._think_end = self._as_id_or_text(think_end_token)

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        return int(self._prefix_token_id)

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:  # a chat template may have written the BOS already
            add_special_tokens = self._add_bos is not False and not string.startswith(self._prefix)
        token_ids = self.tokenizer.encode(
            string, add_special_tokens=add_special_tokens, verbose=False
        )
        bos = self.tokenizer.bos_token_id
        needs_bos = add_special_tokens and self._add_bos and bos is not None
        if needs_bos and token_ids[:1] != [bos]:
            return [bos, *token_ids]
        return list(token_ids)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        render: Callable[..., str] = partial(
            self.tokenizer.apply_chat_template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self.chat_template_args,
        )
        try:
            return render(chat_history)
        except TemplateError:
            text = render([message for message in chat_history if message["role"] != "system"])
            _warn_once("the chat template refuses a system message, so it is dropped")
            return text

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        if self.enable_thinking:
            raise ConfigError(
                "enable_thinking is for tasks that generate, not for those that score"
            )

        def save(index: int, result: Loglikelihood) -> None:
            key, _, _ = requests[index]
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, _answer(result))

        pairs = [(context, continuation) for _, context, continuation in requests]
        return list(map(_answer, self._score(pairs, save, disable_tqdm)))

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        windows = []
        places = []  # of each window: its request, and its number there
        logprobs: list[list[float | None]] = [[] for _ in requests]
        for index, request in enumerate(requests):
            token_ids = self.tok_encode(request.args[0])
            rolling = get_rolling_token_windows(token_ids, self.prefix_token_id, self.max_length, 1)
            for number, window in enumerate(rolling):
                windows.append(make_disjoint_window(window))
                places.append((index, number))
                logprobs[index].append(None)

        totals = [0.0] * len(requests)

        def save(window: int, result: Loglikelihood) -> None:
            index, number = places[window]
            logprobs[index][number] = result.logprob
            if None not in logprobs[index]:
                totals[index] = sum(filter(None, logprobs[index]), 0.0)
                arguments = requests[index].args
                self.cache_hook.add_partial("loglikelihood_rolling", arguments, totals[index])

        self._score(windows, save, disable_tqdm)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        all_params = [self._sampling_params(request.args[1]) for request in requests]
        all_stops = [list(params.stop or ()) for params in all_params]
        if self._think_end is not None:  # a task's stops are for the answer, after the thinking
            for params in all_params:
                params.stop = None
        max_lengths = [self._max_prompt_length(params) for params in all_params]
        prompts = [
            self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests
        ]
        prompts = _truncate_left(prompts, max_lengths)

        texts = [""] * len(requests)

        def save(index: int, output: RequestOutput) -> None:
            if output.error is not None:
                raise EngineError(output.error)
            texts[index] = self._answer_text(output.outputs[0].token_ids, all_stops[index])
            self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])

        self.llm.generate(prompts, all_params, use_tqdm=not disable_tqdm, on_result=save)
        return texts

    def _score(
        self, pairs: list[_Pair], save: Callable[[int, Loglikelihood], None], disable_tqdm: bool
    ) -> list[Loglikelihood]:
        contexts = [context for context, _ in pairs]
        continuations = [continuation for _, continuation in pairs]
        if self.llm.is_encoder_decoder:
            contexts = _truncate_left(contexts, [self.max_length] * len(contexts))
        return self.llm.loglikelihood(
            zip(contexts, continuations, strict=True), use_tqdm=not disable_tqdm, on_result=save
        )

    def _as_id_or_text(self, token: str | int | None) -> str | int | None:
        """A special token must be found by its id, since the decoded text leaves it out."""
        if not isinstance(token, str):
            return token
        if token.isdigit():
            return int(token)
        return self._added_ids.get(token, token)

    def _answer_text(self, token_ids: list[int], stops: list[str]) -> str:
        think_end = self._think_end
        if think_end in token_ids:
            last = max(place for place, token_id in enumerate(token_ids) if token_id == think_end)
            token_ids = token_ids[last + 1 :]
        # The text lacks special tokens, so a stop that is one must be found by its id too.
        stop_ids = set(map(self._added_ids.get, stops))
        token_ids = list(takewhile(lambda token_id: token_id not in stop_ids, token_ids))
        text = self.tokenizer.decode(token_ids, skip_special_tokens=True)
        if isinstance(think_end, int):
            return str(postprocess_generated_text(text.lstrip(), stops, think_end_token=None))
        return str(postprocess_generated_text(text, stops, think_end))

    def _max_prompt_length(self, params: SamplingParams) -> int:
        if self.llm.is_encoder_decoder:  # its output has a context of its own
            return self.max_length
        length = self.max_length - (params.max_tokens or 0)
        if length < 1:
            raise ConfigError(f"max_gen_toks leaves no room in a context of {self.max_length}")
        return length

    def _sampling_params(self, generation_kwargs: dict[str, Any]) -> SamplingParams:
        given = dict(normalize_gen_kwargs(generation_kwargs, self.max_gen_toks))
        stops = [*given.pop("until"), self.tokenizer.eos_token]
        temperature = given.pop("temperature", 1.0)
        settings = {
            "max_tokens": given.pop("max_gen_toks"),
            "temperature": temperature if given.pop("do_sample") else 0.0,
            "stop": [stop for stop in stops if stop],
            "detokenize": False,
            "skip_special_tokens": False,  # a stop string may be a special token
        }
        if given.get("num_beams") == 1:
            del given["num_beams"]
        known = [*vars(SamplingParams()), *VLLM_ONLY]
        for name in given:
            if name not in known:
                raise ConfigError(f"generation_kwargs: {unknown_option_message(name, known)}")
        return SamplingParams(**(settings | given))


def _answer(result: Loglikelihood) -> tuple[float, bool]:
    return result.logprob, result.is_greedy


def _as_mapping(name: str, given: Any) -> dict[str, Any]:
    """In `--model_args`, it is JSON."""
    try:
        return dict(json.loads(given) if isinstance(given, str) else given or {})
    except (TypeError, ValueError):
        raise ConfigError(f"{name} must be a JSON object, got {given!r}") from None


def _truncate_left(prompts: list[list[int]], max_lengths: list[int]) -> list[list[int]]:
    truncated = [prompt[-length:] for prompt, length in zip(prompts, max_lengths, strict=True)]
    if truncated != prompts:
        logger.warning("some prompts lose their start to fit max_length")
    return truncated


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
