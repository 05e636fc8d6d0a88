"""Every kernel on awkward inputs, to be compared with the reference.

Inputs are often slices of a wider tensor, so that a kernel which ignores strides fails.
The tests, the warm-up on a GPU and `scripts/gpu_check.py` all run these same cases.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, get_args

import torch
from torch import Tensor

from octavo.kernels.interface import (
    Activation,
    AttentionSpec,
    CacheShape,
    HeadNorm,
    Kernels,
    LinearSpec,
    LoraBank,
    PagedLayout,
)
from octavo.kernels.reference import ReferenceKernels

_TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_WIDTH = 200  # neither a power of two nor a whole number of vectors
_VOCAB_SIZE = 5003

# (query length, KV length) of each span
_RAGGED = [(1, 1), (37, 37), (1, 70), (21, 150), (2, 17)]
_DECODING = [(1, 1), (1, 16), (1, 17), (1, 131)]
_LONG = [(1, 9), (140, 150)]
_ENCODING = [(5, 5), (70, 70), (1, 1)]
_CROSS = [(1, 40), (9, 3), (1, 70)]


@dataclass(frozen=True)
class Setup:
    heads: int
    shape: CacheShape
    dtype: torch.dtype
    device: torch.device


class _Inputs:
    """Seeded tensors, the same for each backend."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *size: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(size, generator=self._generator)
        return values.to(self.setup.device, dtype or self.setup.dtype)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator).to(self.setup.device, torch.int32)

    def tensor(self, values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.setup.device)


def run(case: str, kernels: Kernels, setup: Setup) -> Tensor:
    return CASES[case](kernels, _Inputs(setup))


def check(case: str, kernels: Kernels, setup: Setup) -> None:
    """Raise `AssertionError` if `kernels` and the reference disagree."""
    on_cpu = replace(setup, device=torch.device("cpu"))  # on a GPU, torch may be set to use TF32
    actual = run(case, kernels, setup).cpu()
    expected = run(case, ReferenceKernels(), on_cpu)
    tolerance = _TOLERANCES[setup.dtype]
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, msg=lambda text: f"{case}: {text}"
    )


def _attention(
    spans: list[tuple[int, int]],
    kernels: Kernels,
    inputs: _Inputs,
    bias: bool = False,
    overflow: bool = False,
    **options: Any,
) -> Tensor:
    setup = inputs.setup
    shape = setup.shape
    query_lengths, kv_lengths = zip(*spans, strict=True)
    longest = max(kv_lengths)
    table_width = longest // shape.block_size + 1
    tables = inputs.shuffled(len(spans) * table_width).view(len(spans), table_width)
    # NaN shows if a kernel reads a slot that was never stored.
    cache = kernels.allocate_cache(tables.numel(), shape, setup.dtype, setup.device)
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)

    positions = torch.arange(longest, dtype=torch.int32, device=setup.device)
    blocks = tables[:, positions // shape.block_size]  # [spans, longest]
    slots = blocks * shape.block_size + positions % shape.block_size
    slots.masked_fill_(positions >= inputs.tensor(kv_lengths)[:, None], -1)
    if "window" in options:  # the engine frees the blocks before it
        for span, (query_length, kv_length) in enumerate(spans):
            first_visible = max(kv_length - query_length + 1 - options["window"], 0)
            slots[span, : first_visible - first_visible % shape.block_size] = -1
    keys, values = inputs.normal(slots.numel(), 2 * shape.kv_heads, shape.head_dim).chunk(2, dim=1)
    if overflow:  # at the second span's last position
        values[longest + kv_lengths[1] - 1, 0, 3] = torch.inf
    kernels.store_kv(keys, values, cache, slots.flatten())

    queries = inputs.normal(sum(query_lengths), setup.heads + 1, shape.head_dim)[:, 1:]
    starts = inputs.tensor([0, *accumulate(query_lengths)])
    layout = PagedLayout(starts, inputs.tensor(kv_lengths), tables, max(query_lengths))
    distance_bias = inputs.normal(setup.heads, 41, dtype=torch.float32) if bias else None
    spec = AttentionSpec(shape.head_dim**-0.5, distance_bias=distance_bias, **options)
    attended = kernels.attention(queries, cache, layout, spec)
    return attended.isnan() if overflow else attended


def _linear(rows: int, depth: int, kernels: Kernels, inputs: _Inputs) -> Tensor:
    weight = inputs.normal(_WIDTH, depth, dtype=torch.bfloat16) * depth**-0.5
    bias = inputs.normal(_WIDTH)
    spec = LinearSpec(
        outputs=_WIDTH,
        inputs=depth,
        has_bias=True,
        dtype=inputs.setup.dtype,
        stored_dtype=weight.dtype,
        device=inputs.setup.device,
    )
    linear = kernels.allocate_linear(spec)
    assert linear.bias is not None
    for at in (slice(75, _WIDTH), slice(0, 70), slice(70, 75)):  # as a fused product is loaded
        linear.weight.write(at, weight[at])
        linear.bias.write(at, bias[at])

    x = inputs.normal(rows, depth + 3)[:, 3:]
    results = [linear(x), linear.unrounded(x), linear.rows(inputs.shuffled(_WIDTH))]
    return torch.cat([result.float().flatten() for result in results])


def _add_lora(kernels: Kernels, inputs: _Inputs) -> Tensor:
    ranks = inputs.tensor([3, 0, 32, 17])
    depth = 150
    slots = inputs.tensor([2] * 20 + [-1, 0, 3, 1, 0, 0, -1, 3] * 2 + [0])
    used = torch.arange(32, device=ranks.device) < ranks[:, None]
    a = inputs.normal(4, depth, 32) * used[:, None, :] * depth**-0.5
    b = inputs.normal(4, 32, _WIDTH) * used[:, :, None] * 0.2
    out = inputs.normal(len(slots), _WIDTH + 9)
    x = inputs.normal(len(slots), depth + 3)[:, 3:]
    kernels.add_lora(out[:, 4:-5], x, LoraBank(a, b, ranks), slots)
    return out


def _add_norm(centered: bool, kernels: Kernels, inputs: _Inputs) -> Tensor:
    x = inputs.normal(5, _WIDTH + 8)[:, 8:]
    residual = inputs.normal(5, _WIDTH, dtype=torch.float32) + 1
    bias = inputs.normal(_WIDTH) if centered else None
    normed = kernels.add_norm(x, residual, inputs.normal(_WIDTH), bias, 1e-2)
    return torch.cat([normed.float(), residual])


def _rotate(divisor: int, kernels: Kernels, inputs: _Inputs) -> Tensor:
    """Rotates the first `1 / divisor` of each head."""
    heads = inputs.setup.heads
    head_dim = inputs.setup.shape.head_dim
    num_pairs = head_dim // 2 // divisor
    x = inputs.normal(7, heads + 1, head_dim)
    cos_sin = inputs.normal(9, 2 * num_pairs, dtype=torch.float32)
    kernels.rotate(x[:, :heads], inputs.shuffled(9)[:7], cos_sin)
    return x


def _norm_heads(kernels: Kernels, inputs: _Inputs) -> Tensor:
    heads = inputs.setup.heads
    head_dim = inputs.setup.shape.head_dim
    x = inputs.normal(3, heads + 1, head_dim)
    weights = inputs.normal(heads, head_dim, dtype=torch.float32)
    kernels.norm_heads(x[:, :heads], HeadNorm(weights, 1e-2))
    return x


def _activate(activation: Activation, gated: bool, kernels: Kernels, inputs: _Inputs) -> Tensor:
    x = inputs.normal(3, 12 * _WIDTH) * 3
    x[0, :2] = inputs.tensor([-200, 200], x.dtype)
    return kernels.activate(x, activation, gated)


def _logits(inputs: _Inputs) -> Tensor:
    """Far from 0. One row is nearly all banned, one is sorted, and one has ties."""
    logits = (inputs.normal(6, _VOCAB_SIZE + 5, dtype=torch.float32) * 5 - 100)[:, 5:]
    logits[1, :-3] = -torch.inf
    logits[2] = logits[2].sort().values
    logits[3] = logits[3].round()
    return logits


def _survey(kernels: Kernels, inputs: _Inputs) -> Tensor:
    logits = _logits(inputs)
    logits[4, 77] = torch.nan
    logits[5, -1] = torch.inf
    survey = kernels.survey(logits, logits[:, -2])
    found = torch.cat([survey.logprobs(logits[:, -2:]), survey.num_above[:, None]], dim=1)
    return found.nan_to_num(nan=1)


def _top_tokens(kernels: Kernels, inputs: _Inputs) -> Tensor:
    logits = _logits(inputs)
    best = [kernels.top_tokens(logits, count) for count in (1, 5, 300)]
    num_repeated = (best[-1].sort().values.diff() == 0).sum(dim=1, keepdim=True)
    # Logits are compared instead of ids, since ties may come in any order.
    return torch.cat([logits.gather(1, torch.cat(best, dim=1)), num_repeated], dim=1)


def _cutoffs(kernels: Kernels, inputs: _Inputs) -> Tensor:
    top_k = inputs.tensor([1, 50, _VOCAB_SIZE, _VOCAB_SIZE, 20, 4000, _VOCAB_SIZE, 3000])
    top_p = inputs.tensor([1, 1, 0.7, 1e-30, 0.5, 1, 1, 1], torch.float32)
    scores = inputs.normal(len(top_k), _VOCAB_SIZE, dtype=torch.float32) * 3
    scores[5] *= 1000
    scores[7, ::2] = -torch.inf
    scores -= scores.amax(dim=1, keepdim=True)
    return scores >= kernels.cutoffs(scores, top_k, top_p)[:, None]


def _gumbel_argmax(kernels: Kernels, inputs: _Inputs) -> Tensor:
    seeds = inputs.tensor([0, 0, 1, -1, 2**63 - 1, -(2**63), 42, 43], torch.int64)
    scores = inputs.normal(len(seeds), _VOCAB_SIZE, dtype=torch.float32)
    scores[::2, : _VOCAB_SIZE - 9] = -torch.inf
    floors = inputs.tensor([-torch.inf] * 5 + [3, 0, 2.5], torch.float32)
    return kernels.gumbel_argmax(scores, floors, seeds, inputs.shuffled(100_000)[: len(seeds)])


CASES: dict[str, Callable[[Kernels, _Inputs], Tensor]] = {
    "attention ragged": partial(_attention, _RAGGED),
    "attention decoding": partial(_attention, _DECODING),
    "attention long": partial(_attention, _LONG),
    "attention decoding far": partial(_attention, _DECODING, bias=True, window=70),
    "attention biased": partial(_attention, _RAGGED, bias=True),
    "attention encoder": partial(_attention, _ENCODING, bias=True, causal=False),
    "attention cross": partial(_attention, _CROSS, causal=False),
    "attention overflowed": partial(_attention, _RAGGED, overflow=True),
    "attention windowed": partial(_attention, _RAGGED, window=19, soft_cap=2.0),
    **{f"linear {rows} rows": partial(_linear, rows, 40) for rows in (1, 2, 3, 4, 5)},
    "linear deep": partial(_linear, 19, 1100),
    "lora": _add_lora,
    "rms norm": partial(_add_norm, False),
    "layer norm": partial(_add_norm, True),
    "head norm": _norm_heads,
    "rotary": partial(_rotate, 1),
    "rotary in part": partial(_rotate, 4),
    **{kind: partial(_activate, kind, False) for kind in get_args(Activation)},
    **{f"gated {kind}": partial(_activate, kind, True) for kind in get_args(Activation)},
    "survey": _survey,
    "top tokens": _top_tokens,
    "cutoffs": _cutoffs,
    "gumbel argmax": _gumbel_argmax,
}

# Enough to exercise every tuned GPU kernel. Each further case would cost a compilation at start-up.
ESSENTIAL_CASES = [
    "attention ragged",
    "attention decoding",
    "attention long",
    "attention encoder",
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
