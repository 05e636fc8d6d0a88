"""The least time in which this machine could run some jobs exactly."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import transformers

from octavo.bench.setting import Setting
from octavo.bench.timing import seconds_of
from octavo.bench.workloads import Job

# In an encoder-decoder model, the weights that only the prompt passes through.
_PROMPT_WEIGHTS = ("encoder.", "EncDecAttention.k", "EncDecAttention.v")


def floor_seconds(model: str, jobs: list[Job], setting: Setting) -> float:
    """Matrix products at torch's best rate, or else one read of the stored weights per step.

    Shared prefixes count once. Attention and everything else count as free.
    """
    config = transformers.AutoConfig.from_pretrained(model)
    weights_per_input, weights_per_output = _weights_per_token(config)
    head_weights = config.vocab_size * config.hidden_size

    num_inputs = count_unshared_tokens([job.prompt for job in jobs])
    num_outputs = sum(job.new_tokens for job in jobs)
    num_logit_rows = num_outputs or num_inputs
    multiplications = (
        num_inputs * weights_per_input
        + num_outputs * weights_per_output
        + num_logit_rows * head_weights
    )

    num_steps = max(job.new_tokens for job in jobs)
    stored_dtype = config.dtype or torch.float32
    dtype: torch.dtype = getattr(torch, setting.precision)
    bytes_per_weight = min(stored_dtype.itemsize, dtype.itemsize)
    bytes_read = num_steps * (weights_per_output + head_weights) * bytes_per_weight
    # Without instructions for a narrow type, float32 is the faster way to multiply it.
    rate = max(map(_multiplications_per_s, {dtype, torch.float32}))
    return max(multiplications / rate, bytes_read / _bytes_per_s())


def count_unshared_tokens(prompts: list[list[int]]) -> int:
    """In sorted order, a prompt shares no more with any earlier one than with its neighbour."""
    num_shared = sum(_common_length(a, b) for a, b in pairwise(sorted(prompts)))
    return sum(map(len, prompts)) - num_shared


def _common_length(a: list[int], b: list[int]) -> int:
    length = 0
    while length < min(len(a), len(b)) and a[length] == b[length]:
        length += 1
    return length


def _weights_per_token(config: Any) -> tuple[int, int]:
    """How many the layers multiply a prompt's token by, and how many a new token."""
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    total = 0
    prompt_only = 0
    for name, parameter in model.named_parameters():
        is_in_a_layer = any(character.isdigit() for character in name)
        if parameter.ndim == 3:  # [experts, outputs, inputs]
            total += config.num_experts_per_tok * parameter[0].numel()
        elif parameter.ndim == 2 and is_in_a_layer:
            total += parameter.numel()
            if any(part in name for part in _PROMPT_WEIGHTS):
                prompt_only += parameter.numel()
    if config.is_encoder_decoder:
        return prompt_only, total - prompt_only
    return total, total


def _multiplications_per_s(dtype: torch.dtype) -> float:
    square = torch.randn(1024, 1024).to(dtype)
    multiply = torch._int_mm if dtype == torch.int8 else torch.mm
    return len(square) ** 3 / _best_time(lambda: multiply(square, square))


def _bytes_per_s() -> float:
    larger_than_any_cache = torch.ones(2**28)
    return larger_than_any_cache.nbytes / _best_time(larger_than_any_cache.sum)


def _best_time(action: Callable[[], object]) -> float:
    return min(seconds_of(action) for _ in range(10))
