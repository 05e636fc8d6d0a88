"""Routing tokens to experts, and adding up what the experts return.

Nothing is read on the host, so graphs can record it. Nothing is atomic, so sums have one order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.kernels.interface import Routing, RoutingSpec

_PAIR_TILE = 1024
_WIDTH_TILE = 512


def route(logits: Tensor, spec: RoutingSpec, num_unpadded: Tensor) -> Routing:
    num_tokens, num_experts = logits.shape
    num_local = len(spec.local_experts)
    weights = logits.new_empty((num_tokens, spec.top_k))
    chosen = torch.empty_like(weights, dtype=torch.int32)
    places = torch.empty_like(chosen)
    tokens = chosen.new_empty(chosen.numel())
    starts = chosen.new_empty(num_local + 1)
    _choose[(num_tokens,)](
        weights,
        chosen,
        places,
        logits,
        spec.scales,
        num_unpadded,
        logits.stride(0),
        EXPERTS=num_experts,
        TOP_K=spec.top_k,
        RENORMALIZE=spec.renormalize,
        FIRST_LOCAL=spec.local_experts.start,
        TILE=triton.next_power_of_2(num_experts),
        num_warps=1,
    )
    _sort[(num_local,)](
        places, tokens, starts, chosen, chosen.numel(), TOP_K=spec.top_k, TILE=_PAIR_TILE
    )
    return Routing(weights, places, tokens, starts)


def combine(rows: Tensor, routing: Routing) -> Tensor:
    num_tokens, top_k = routing.places.shape
    width = rows.shape[1]
    out = rows.new_empty((num_tokens, width))
    _combine[(num_tokens, triton.cdiv(width, _WIDTH_TILE))](
        out,
        rows,
        routing.weights,
        routing.places,
        rows.stride(0),
        WIDTH=width,
        TOP_K=top_k,
        TILE_RANKS=triton.next_power_of_2(top_k),
        TILE=_WIDTH_TILE,
    )
    return out


@triton.jit(do_not_specialize=["num_unpadded"])  # it is aligned only by chance
def _choose(
    weights,
    chosen,
    places,
    logits,
    scales,
    num_unpadded,
    stride,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    FIRST_LOCAL: tl.constexpr,
    TILE: tl.constexpr,
):
    """One token's best experts, numbered from the first local one, and their weights."""
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, TILE)
    is_expert = experts < EXPERTS
    scores = tl.load(logits + token * stride + experts, mask=is_expert, other=float("-inf"))
    keys = tl.where(scores == scores, scores, float("-inf"))  # a graph's padding may be NaN
    ranks = tl.full([TILE], TOP_K, tl.int32)
    for rank in range(TOP_K):
        is_free = is_expert & (ranks == TOP_K)
        best_key = tl.max(tl.where(is_free, keys, float("-inf")))
        best = tl.min(tl.where(is_free & (keys == best_key), experts, TILE))
        ranks = tl.where(experts == best, rank, ranks)

    is_chosen = ranks < TOP_K
    masses = tl.exp(scores - tl.max(keys))
    total = tl.sum(masses * is_chosen.to(tl.float32)) if RENORMALIZE else tl.sum(masses)
    shares = masses / total
    if scales is not None:
        shares *= tl.load(scales + experts, mask=is_chosen, other=0.0)
    pairs = token * TOP_K + ranks
    tl.store(weights + pairs, shares, mask=is_chosen)
    local = tl.where(token < tl.load(num_unpadded), experts - FIRST_LOCAL, -1)
    tl.store(chosen + pairs, local, mask=is_chosen)
    tl.store(places + pairs, tl.full([TILE], -1, tl.int32), mask=is_chosen)  # if no expert sorts it


@triton.jit(do_not_specialize=["num_pairs"])
def _sort(places, tokens, starts, chosen, num_pairs, TOP_K: tl.constexpr, TILE: tl.constexpr):
    """A counting sort, in which each local expert's program gives rows to its own pairs."""
    expert = tl.program_id(0)
    num_before = tl.zeros([TILE], tl.int32)
    for first in range(0, num_pairs, TILE):
        pairs = first + tl.arange(0, TILE)
        experts = tl.load(chosen + pairs, mask=pairs < num_pairs, other=-1)
        num_before += ((experts >= 0) & (experts < expert)).to(tl.int32)
    next_row = tl.sum(num_before)
    tl.store(starts + expert, next_row)

    for first in range(0, num_pairs, TILE):
        pairs = first + tl.arange(0, TILE)
        is_own = tl.load(chosen + pairs, mask=pairs < num_pairs, other=-1) == expert
        rows = next_row + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(places + pairs, rows, mask=is_own)
        tl.store(tokens + rows, pairs // TOP_K, mask=is_own)
        next_row += tl.sum(is_own.to(tl.int32))
    if expert == tl.num_programs(0) - 1:
        tl.store(starts + expert + 1, next_row)


@triton.jit
def _combine(
    out,
    rows,
    weights,
    places,
    stride,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE_RANKS: tl.constexpr,
    TILE: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    ranks = tl.arange(0, TILE_RANKS)[:, None]
    pairs = token * TOP_K + ranks
    own_places = tl.load(places + pairs, mask=ranks < TOP_K, other=-1).to(tl.int64)
    is_local = own_places >= 0
    own_weights = tl.load(weights + pairs, mask=is_local, other=0.0)
    cells = rows + own_places * stride + columns[None, :]  # [top_k, width]
    values = tl.load(cells, mask=is_local & inside[None, :], other=0.0)
    total = tl.sum(own_weights * values.to(tl.float32), axis=0)
    tl.store(out + token * WIDTH + columns, total.to(out.dtype.element_ty), mask=inside)
