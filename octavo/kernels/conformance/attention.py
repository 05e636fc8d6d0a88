"""The cases of paged attention, with the stores that fill its cache."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from octavo.kernels.conformance.inputs import Inputs
from octavo.kernels.interface import AttentionSpec, Kernels, KVCache, PagedLayout, SharedPrefixes
from octavo.kernels.packing import FP8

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
    has_sinks: bool = False,
    spaced: bool = False,
    **options: Any,
) -> list[Tensor]:
    setup = inputs.setup
    shape = setup.shape
    query_lengths, kv_lengths = zip(*spans, strict=True)
    longest = max(kv_lengths)
    table_width = longest // shape.block_size + 1
    tables = inputs.shuffled(len(spans) * table_width).view(len(spans), table_width)
    # NaN shows if a kernel reads a slot that was never stored.
    num_blocks = 2 * tables.numel() if spaced else tables.numel()
    cache = kernels.allocate_cache(num_blocks, shape, FP8 if fp8 else setup.dtype, setup.device)
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    if spaced:  # as where two layers share a tensor
        cache = KVCache(cache.keys[1::2], cache.values[1::2], shape)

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
    sinks = inputs.normal(setup.heads, dtype=torch.float32) * 2 + 3 if has_sinks else None
    spec = AttentionSpec(shape.head_dim**-0.5, distance_bias=distance_bias, sinks=sinks, **options)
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


ATTENTION_CASES: dict[str, Callable[[Kernels, Inputs], list[Tensor]]] = {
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
    "attention sinks": partial(_attention, _RAGGED, has_sinks=True, window=19),
    "attention sinks shared": partial(_attention, _SHARING, has_sinks=True, shares=True),
    "attention spaced": partial(_attention, _RAGGED, spaced=True),
}
