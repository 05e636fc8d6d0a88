"""Every kernel on awkward inputs, to be compared with the reference.

Inputs are often slices of a wider tensor, so that a kernel which ignores strides fails.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, get_args

import torch
from torch import Tensor

from octavo.kernels.conformance.inputs import Inputs
from octavo.kernels.conformance.products import PRODUCT_CASES
from octavo.kernels.interface import (
    Activation,
    AttentionSpec,
    HeadNorm,
    Kernels,
    LoraSpec,
    PagedLayout,
    SharedPrefixes,
)
from octavo.kernels.packing import FP8

_WIDTH = 200  # neither a power of two nor a whole number of vectors
_VOCAB_SIZE = 5003

# (query length, KV length) of each span
_RAGGED = [(1, 1), (37, 37), (1, 70), (21, 150), (2, 17)]
_DECODING = [(1, 1), (1, 16), (1, 17), (1, 131)]
_DRAFTING = [(5, 150), (8, 8), (9, 70), (0, 1), (0, 1)]  # padded, as for a graph
_BRIEF = [(1, 3), (2, 4)]  # too few keys to split
_LONG = [(1, 9), (140, 150)]
_ENCODING = [(5, 5), (70, 70), (1, 1)]
# Two cohorts, out of order, among spans that share nothing.
_SHARING = [(1, 200), (1, 90), (11, 150), (1, 161), (1, 97), *[(1, 170)] * 3, (1, 30), (0, 1)]
_COHORTS = [([6, 0, 3, 7, 5], 160), ([1, 4], 70)]  # members, and about how many keys they share
_CROSS = [(1, 40), (9, 3), (1, 70)]


def _attention(
    spans: list[tuple[int, int]],
    kernels: Kernels,
    inputs: Inputs,
    bias: bool = False,
    overflow: bool = False,
    fp8: bool = False,
    shares: bool = False,
    **options: Any,
) -> list[Tensor]:
    setup = inputs.setup
    shape = setup.shape
    query_lengths, kv_lengths = zip(*spans, strict=True)
    longest = max(kv_lengths)
    table_width = longest // shape.block_size + 1
    tables = inputs.shuffled(len(spans) * table_width).view(len(spans), table_width)
    # NaN shows if a kernel reads a slot that was never stored.
    cache = kernels.allocate_cache(tables.numel(), shape, FP8 if fp8 else setup.dtype, setup.device)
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
    if fp8:  # beyond its range, in the first span, which has one key
        values[0, 0, :2] = inputs.tensor([1000, -460], values.dtype)
    kernels.store_kv(keys, values, cache, slots.flatten())

    shared = _share_prefixes(tables, inputs) if shares else None
    queries = inputs.normal(sum(query_lengths), setup.heads + 1, shape.head_dim)[:, 1:]
    starts = inputs.tensor([0, *accumulate(query_lengths)])
    layout = PagedLayout(starts, inputs.tensor(kv_lengths), tables, max(query_lengths), shared)
    distance_bias = inputs.normal(setup.heads, 41, dtype=torch.float32) if bias else None
    spec = AttentionSpec(shape.head_dim**-0.5, distance_bias=distance_bias, **options)
    attended = kernels.attention(queries, cache, layout, spec)
    return [attended.isnan() if overflow else attended]


def _share_prefixes(tables: Tensor, inputs: Inputs) -> SharedPrefixes:
    """Gives the members of each cohort the first blocks of its first one."""
    block_size = inputs.setup.shape.block_size
    members = []
    starts = [0]
    lengths = [0] * len(tables)
    for cohort, length in _COHORTS:
        num_blocks = length // block_size
        for span in cohort[1:]:
            tables[span, :num_blocks] = tables[cohort[0], :num_blocks]
        for span in cohort:
            lengths[span] = num_blocks * block_size
        members += cohort
        starts.append(len(members))
    starts += [len(members)] * (len(tables) + 1 - len(starts))
    members += [0] * (len(tables) - len(members))
    return SharedPrefixes(*map(inputs.tensor, (members, starts, lengths)))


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
    "attention ragged": partial(_attention, _RAGGED),
    "attention decoding": partial(_attention, _DECODING),
    "attention drafting": partial(_attention, _DRAFTING),
    "attention brief": partial(_attention, _BRIEF),
    "attention long": partial(_attention, _LONG),
    "attention decoding far": partial(_attention, _DECODING, bias=True, window=70),
    "attention biased": partial(_attention, _RAGGED, bias=True),
    "attention encoder": partial(_attention, _ENCODING, bias=True, causal=False),
    "attention cross": partial(_attention, _CROSS, causal=False),
    "attention shared": partial(_attention, _SHARING, shares=True),
    "attention shared far": partial(_attention, _SHARING, shares=True, bias=True, soft_cap=2.0),
    "attention overflowed": partial(_attention, _RAGGED, overflow=True),
    "attention windowed": partial(_attention, _RAGGED, window=19, soft_cap=2.0),
    "attention fp8 ragged": partial(_attention, _RAGGED, fp8=True),
    "attention fp8 long": partial(_attention, _LONG, fp8=True),
    "attention fp8 overflowed": partial(_attention, _DECODING, fp8=True, overflow=True),
    **PRODUCT_CASES,
    "lora": _add_lora,
    "rms norm": partial(_add_norm, False),
    "layer norm": partial(_add_norm, True),
    "head norm": _norm_heads,
    "rotary": partial(_rotate, 1),
    "rotary in part": partial(_rotate, 4),
    **{kind: partial(_activate, kind, False) for kind in get_args(Activation)},
    **{f"gated {kind}": partial(_activate, kind, True) for kind in get_args(Activation)},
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
FP8_CACHE_CASES = ["attention fp8 ragged", "attention fp8 long"]
PACKED_CASES = {
    "int4": ["packed int4 with zeros", "packed int4 with zeros prefill"],
    "int8": ["packed int8", "packed int8 prefill"],
    "fp4": ["packed fp4", "packed fp4 prefill"],
    "fp8": ["packed fp8", "packed fp8 blocks prefill"],
}
