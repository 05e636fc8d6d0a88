"""Importing this registers the `octavo` backend of lm-evaluation-harness.

It tokenizes and truncates as the harness's `hf` backend does, so the two agree per sample.
"""

import logging
from typing import Any

import lm_eval.models  # noqa: F401  (the harness registers its own backends only if it has none)
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from octavo.api.llm import LLM
from octavo.engine.config import unknown_option_message
from octavo.engine.errors import ConfigError
from octavo.engine.sampling_params import SamplingParams

logger = logging.getLogger("octavo")


@register_model("octavo")
class OctavoLM(TemplateLM):
    """`options` are `LLM`'s. The engine batches by itself, so batch sizes have no effect."""

    def __init__(
        self,
        pretrained: str | None = None,
        *,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        device: str = "auto",
        batch_size: Any = None,
        max_batch_size: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if pretrained is None:
            raise ConfigError("name the model, as in --model_args pretrained=openai-community/gpt2")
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
        text: str = self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )
        return text

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        contexts = [context for _, context, _ in requests]
        continuations = [continuation for _, _, continuation in requests]
        if self.llm.is_encoder_decoder:
            contexts = _truncate_left(contexts, [self.max_length] * len(contexts))
        pairs = list(zip(contexts, continuations, strict=True))
        results = self.llm.loglikelihood(pairs, use_tqdm=not disable_tqdm)
        return [(result.logprob, result.is_greedy) for result in results]

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        windows = []
        request_indices = []  # of each window
        for index, request in enumerate(requests):
            token_ids = self.tok_encode(request.args[0])
            rolling = get_rolling_token_windows(token_ids, self.prefix_token_id, self.max_length, 1)
            for window in rolling:
                context, continuation = make_disjoint_window(window)
                windows.append((None, context, continuation))
                request_indices.append(index)

        totals = [0.0] * len(requests)
        results = self._loglikelihood_tokens(windows, disable_tqdm)
        for index, (logprob, _) in zip(request_indices, results, strict=True):
            totals[index] += logprob
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        all_params = [self._sampling_params(request.args[1]) for request in requests]
        max_lengths = [self._max_prompt_length(params) for params in all_params]
        prompts = [
            self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests
        ]
        prompts = _truncate_left(prompts, max_lengths)
        outputs = self.llm.generate(prompts, all_params, use_tqdm=not disable_tqdm)

        texts = []
        for output, params in zip(outputs, all_params, strict=True):
            text = self.tokenizer.decode(output.outputs[0].token_ids, skip_special_tokens=True)
            texts.append(postprocess_generated_text(text, params.stop, think_end_token=None))
        return texts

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
        known = vars(SamplingParams())
        for name in given:
            if name not in known:
                raise ConfigError(f"generation_kwargs: {unknown_option_message(name, known)}")
        return SamplingParams(**(settings | given))


def _truncate_left(prompts: list[list[int]], max_lengths: list[int]) -> list[list[int]]:
    truncated = [prompt[-length:] for prompt, length in zip(prompts, max_lengths, strict=True)]
    if truncated != prompts:
        logger.warning("some prompts lose their start to fit max_length")
    return truncated
