"""The least time in which this machine could run some jobs exactly."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import transformers
from torch import Tensor

from octavo.bench.setting import Setting
from octavo.bench.timing import seconds_of
from octavo.bench.workloads import Job
from octavo.engine.loading.formats.rounding import quantize
from octavo.kernels import load_kernels
from octavo.kernels.interface import LinearSpec
from octavo.kernels.packing import Packing

# In an encoder-decoder model, the weights that only the prompt passes through.
_PROMPT_WEIGHTS = ("encoder.", "EncDecAttention.k", "EncDecAttention.v")
_CPU = torch.device("cpu")


def floor_seconds(model: str, jobs: list[Job], setting: Setting) -> float:
    """Matrix products at the best known rate, or else one read of the stored weights per step.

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
    """By the faster of torch and Octavo. torch is far from the peak on AMD, and without VNNI."""
    square = torch.randn(1024, 1024)
    products = (_torch_product(square, dtype), _own_product(square, dtype))
    return len(square) ** 3 / min(map(_best_time, products))


def _torch_product(square: Tensor, dtype: torch.dtype) -> Callable[[], Tensor]:
    square = square.to(dtype)
    return partial(torch._int_mm if dtype == torch.int8 else torch.mm, square, square)


def _own_product(square: Tensor, dtype: torch.dtype) -> Callable[[], Tensor]:
    packing = Packing("int8", may_round_inputs=True) if dtype == torch.int8 else None
    square = square if packing else square.to(dtype)
    size = len(square)
    spec = LinearSpec(size, size, False, square.dtype, square.dtype, _CPU, packing)
    linear = load_kernels("cpu", _CPU).allocate_linear(spec)
    weight = quantize(square, "int8", slice(None), _CPU) if packing else square
    linear.weight.write(slice(0, size), weight)
    return partial(linear, square)


def _bytes_per_s() -> float:
    larger_than_any_cache = torch.ones(2**28)
    return larger_than_any_cache.nbytes / _best_time(larger_than_any_cache.sum)


def _best_time(action: Callable[[], object]) -> float:
    return min(seconds_of(action) for _ in range(10))
