"""Every kernel on awkward inputs, to be compared with the reference.

Inputs are often slices of a wider tensor, so that a kernel which ignores strides fails.
"""

from collections.abc import Callable
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from octavo.kernels.conformance.attention import ATTENTION_CASES
from octavo.kernels.conformance.inputs import Inputs
from octavo.kernels.conformance.products import PRODUCT_CASES
from octavo.kernels.conformance.scans import SCAN_CASES
from octavo.kernels.interface import (
    Activation,
    HeadNorm,
    Kernels,
    LoraSpec,
)

_WIDTH = 200  # neither a power of two nor a whole number of vectors
_VOCAB_SIZE = 5003


def _add_lora(kernels: Kernels, inputs: Inputs) -> list[Tensor]:
    setup = inputs.setup
    depth = 150
    bank = kernels.allocate_lora(LoraSpec(4, depth, 32, _WIDTH, setup.dtype, setup.device))
    bank.a.fill_(torch.nan)  # it shows if a kernel reads past an adapter's padding
    bank.b.fill_(torch.nan)
    for slot, rank, padded in [(0, 3, 16), (2, 32, 32), (3, 17, 32)]:
        bank.a[slot, :, :padded] = 0
        bank.b[slot, :padded] = 0
        bank.a[slot, :, :rank] = inputs.normal(depth, rank) * depth**-0.5
        bank.b[slot, :rank] = inputs.normal(rank, _WIDTH) * 0.2
        bank.ranks[slot] = rank
    slots = inputs.tensor([2] * 20 + [-1, 0, 3, 1, 0, 0, -1, 3] * 2 + [0])
    out = inputs.normal(len(slots), _WIDTH + 9)
    x = inputs.normal(len(slots), depth + 3)[:, 3:]
    kernels.add_lora(out[:, 4:-5], x, bank, slots)
    return [out]


def _add_norm(centered: bool, kernels: Kernels, inputs: Inputs) -> list[Tensor]:
    x = inputs.normal(5, _WIDTH + 8)[:, 8:]
    residual = inputs.normal(5, _WIDTH, dtype=torch.float32) + 1
    bias = inputs.normal(_WIDTH) if centered else None
    normed = kernels.add_norm(x, residual, inputs.normal(_WIDTH), bias, 1e-2)
    return [normed, residual]


def _rotate(divisor: int, kernels: Kernels, inputs: Inputs) -> list[Tensor]:
    """Rotates the first `1 / divisor` of each head."""
    heads = inputs.setup.heads
    head_dim = inputs.setup.shape.head_dim
    num_pairs = head_dim // 2 // divisor
    x = inputs.normal(7, heads + 1, head_dim)
    cos_sin = inputs.normal(9, 2 * num_pairs, dtype=torch.float32)
    kernels.rotate(x[:, :heads], inputs.shuffled(9)[:7], cos_sin)
    return [x]


def _norm_heads(kernels: Kernels, inputs: Inputs) -> list[Tensor]:
    heads = inputs.setup.heads
    head_dim = inputs.setup.shape.head_dim
    x = inputs.normal(3, heads + 1, head_dim)
    weights = inputs.normal(heads, head_dim, dtype=torch.float32)
    kernels.norm_heads(x[:, :heads], HeadNorm(weights, 1e-2))
    return [x]


def _activate(
    activation: Activation, gated: bool, kernels: Kernels, inputs: Inputs
) -> list[Tensor]:
    x = inputs.normal(3, 12 * _WIDTH) * 3
    x[0, :2] = inputs.tensor([-200, 200], x.dtype)
    return [kernels.activate(x, activation, gated)]


def _gate(kernels: Kernels, inputs: Inputs) -> list[Tensor]:
    gates = inputs.normal(3, 6 * _WIDTH + 8)[:, 8:] * 3
    return [kernels.gate(inputs.normal(3, 6 * _WIDTH), gates, "sigmoid")]


def _clamped_swiglu(kernels: Kernels, inputs: Inputs) -> list[Tensor]:
    x = inputs.normal(3, 12 * _WIDTH + 8)[:, 8:] * 3
    x[0, 0] = x[0, 3] = torch.nan
    return [kernels.clamped_swiglu(x, 1.702, 2.5).nan_to_num(nan=100)]


def _logits(inputs: Inputs) -> Tensor:
    """Far from 0. One row is nearly all banned, one is sorted, and one has ties."""
    logits = (inputs.normal(6, _VOCAB_SIZE + 5, dtype=torch.float32) * 5 - 100)[:, 5:]
    logits[1, :-3] = -torch.inf
    logits[2] = logits[2].sort().values
    logits[3] = logits[3].round()
    return logits


def _survey(kernels: Kernels, inputs: Inputs) -> list[Tensor]:
    logits = _logits(inputs)
    logits[4, 77] = torch.nan
    logits[5, -1] = torch.inf
    survey = kernels.survey(logits, logits[:, -2])
    return [survey.logprobs(logits[:, -2:]).nan_to_num(nan=1), survey.num_above]


def _best_tokens(kernels: Kernels, inputs: Inputs) -> list[Tensor]:
    logits = _logits(inputs)
    logits[4, 77] = torch.nan
    peaks, token_ids = kernels.best_tokens(logits)
    return [peaks.nan_to_num(nan=1), token_ids]


def _top_tokens(kernels: Kernels, inputs: Inputs) -> list[Tensor]:
    logits = _logits(inputs)
    best = [kernels.top_tokens(logits, count) for count in (1, 5, 300)]
    num_repeated = (best[-1].sort().values.diff() == 0).sum(dim=1)
    # The bits of the logits are compared instead of ids, since ties may come in any order.
    return [logits.gather(1, torch.cat(best, dim=1)).view(torch.int32), num_repeated]


def _cutoffs(kernels: Kernels, inputs: Inputs) -> list[Tensor]:
    top_k = inputs.tensor([1, 50, _VOCAB_SIZE, _VOCAB_SIZE, 20, 4000, _VOCAB_SIZE, 3000])
    top_p = inputs.tensor([1, 1, 0.7, 1e-30, 0.5, 1, 1, 1], torch.float32)
    scores = inputs.normal(len(top_k), _VOCAB_SIZE, dtype=torch.float32) * 3
    scores[5] *= 1000
    scores[7, ::2] = -torch.inf
    scores -= scores.amax(dim=1, keepdim=True)
    cutoffs = kernels.cutoffs(scores, top_k, top_p)
    return [(scores >= cutoffs[:, None]) & scores.isfinite()]


def _gumbel_argmax(kernels: Kernels, inputs: Inputs) -> list[Tensor]:
    seeds = inputs.tensor([0, 0, 1, -1, 2**63 - 1, -(2**63), 42, 43], torch.int64)
    scores = inputs.normal(len(seeds), _VOCAB_SIZE, dtype=torch.float32)
    scores[::2, : _VOCAB_SIZE - 9] = -torch.inf
    floors = inputs.tensor([-torch.inf] * 5 + [3, 0, 2.5], torch.float32)
    positions = inputs.shuffled(100_000)[: len(seeds)]
    return [kernels.gumbel_argmax(scores, floors, seeds, positions)]


CASES: dict[str, Callable[[Kernels, Inputs], list[Tensor]]] = {
    **ATTENTION_CASES,
    **SCAN_CASES,
    **PRODUCT_CASES,
    "lora": _add_lora,
    "rms norm": partial(_add_norm, False),
    "layer norm": partial(_add_norm, True),
    "head norm": _norm_heads,
    "rotary": partial(_rotate, 1),
    "rotary in part": partial(_rotate, 4),
    **{kind: partial(_activate, kind, False) for kind in get_args(Activation)},
    **{f"gated {kind}": partial(_activate, kind, True) for kind in get_args(Activation)},
    "gate": _gate,
    "clamped swiglu": _clamped_swiglu,
    "survey": _survey,
    "best tokens": _best_tokens,
    "top tokens": _top_tokens,
    "cutoffs": _cutoffs,
    "gumbel argmax": _gumbel_argmax,
}

# Enough to exercise every tuned GPU kernel. Each further case would cost a compilation at start-up.
ESSENTIAL_CASES = [
    "attention ragged",
    "attention decoding",
    "attention drafting",
    "attention brief",
    "attention long",
    "attention encoder",
    "attention shared",
    "lora",
    "rms norm",
    "layer norm",
    "head norm",
    "rotary",
    "gated silu",
    "gelu_tanh",
    "survey",
    "cutoffs",
    "gumbel argmax",
]
# The kernels that a GPU has only with `batch_invariant`.
INVARIANT_CASES = ["linear 3 rows", "top tokens"]
# Those that only some models run.
EXPERT_CASES = ["route renormalized", "experts", "experts prefill"]
RECURRENT_CASES = ["scan", "gate"]
SINK_CASES = ["attention sinks", "clamped swiglu"]
FP8_CACHE_CASES = ["attention fp8 ragged", "attention fp8 long"]
PACKED_CASES = {
    "int4": ["packed int4 with zeros", "packed int4 with zeros prefill"],
    "int8": ["packed int8", "packed int8 prefill"],
    "fp4": ["packed fp4", "packed fp4 prefill"],
    "fp8": ["packed fp8", "packed fp8 blocks prefill"],
}
