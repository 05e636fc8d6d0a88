"""Top-k and top-p without a sort: a bisection that drops the tokens it has ruled out.

A score's depth is the bits of its magnitude. No score is above 0, so deeper means lower.
"""

import triton
import triton.language as tl
from torch import Tensor

_LANES = 4096
_DEEPEST = tl.constexpr(0x7F7FFFFF)  # of a finite score
_FIRST_PIVOT = tl.constexpr(0x41000000)  # 8.0: few tokens lie above it, and most cutoffs do


def cutoffs(scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    rows, vocab_size = scores.shape
    out = scores.new_empty(rows)
    scratch = scores.new_empty(scores.shape)
    _cutoffs[(rows,)](
        out,
        scores,
        scratch,
        top_k,
        top_p,
        scores.stride(0),
        VOCAB_SIZE=vocab_size,
        LANES=_LANES,
        num_warps=16,
    )
    return out


@triton.jit
def _cutoffs(
    out, scores, scratch, top_k, top_p, stride, VOCAB_SIZE: tl.constexpr, LANES: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    scores += row * stride
    scratch += row * VOCAB_SIZE
    k = tl.load(top_k + row)
    p = tl.load(top_p + row)
    depth = tl.full([], _DEEPEST, tl.int32)
    if k < VOCAB_SIZE:
        depth = _search(scores, scratch, depth, k.to(tl.float32), False, VOCAB_SIZE, LANES)
    if p < 1:
        depth = _search(scores, scratch, depth, p, True, VOCAB_SIZE, LANES)
    tl.store(out + row, -depth.to(tl.float32, bitcast=True))


@triton.jit
def _search(
    source,
    scratch,
    high,
    wanted,
    BY_MASS: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    LANES: tl.constexpr,
):
    """Of the tokens down to `high`: the least depth that holds a number, or a share of their mass.

    The row is seen as [levels, LANES]. Each round weighs the tokens down to a pivot, and each lane
    packs those that are still in question into its lowest levels, so no lane waits for another.
    Two to five rounds read the whole row, and the others a level or two.
    """
    lanes = tl.arange(0, LANES)
    heights = (VOCAB_SIZE - lanes + LANES - 1) // LANES
    low = tl.zeros_like(high)
    pivot = tl.minimum(high, _FIRST_PIVOT)
    whole = 0.0  # the weight of all the tokens
    above = 0.0  # of those above `low`
    while low < high:
        new_heights = tl.zeros([LANES], tl.int32)
        totals = tl.zeros([LANES], tl.float32)
        to_pivot = tl.zeros([LANES], tl.float32)
        shallowest = tl.full([LANES], _DEEPEST, tl.int32)
        deepest = tl.zeros([LANES], tl.int32)
        for level in range(tl.max(heights)):
            cells = source + level * LANES + lanes
            values = tl.load(cells, mask=level < heights, other=float("-inf"))
            depths = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
            kept = (low <= depths) & (depths <= high)
            tl.debug_barrier()  # another thread may store what this one loads
            tl.store(scratch + new_heights * LANES + lanes, values, mask=kept)
            new_heights += kept.to(tl.int32)
            weights = tl.where(kept, tl.exp(values) if BY_MASS else 1.0, 0.0)
            totals += weights
            to_pivot += tl.where(depths <= pivot, weights, 0.0)
            shallowest = tl.where(kept, tl.minimum(shallowest, depths), shallowest)
            deepest = tl.where(kept, tl.maximum(deepest, depths), deepest)
        tl.debug_barrier()
        source = scratch
        heights = new_heights

        whole = tl.where(whole == 0, tl.sum(totals), whole)
        reached = above + tl.sum(to_pivot)
        low = tl.min(shallowest)
        high = tl.max(deepest)
        if reached >= (wanted * whole if BY_MASS else wanted):
            high = tl.minimum(high, pivot)
        else:
            low = tl.maximum(low, pivot + 1)
            above = reached
        # Halfway by value: by bits, eight whole passes would go to finding the exponent.
        middle = low.to(tl.float32, bitcast=True) / 2 + high.to(tl.float32, bitcast=True) / 2
        pivot = tl.minimum(tl.maximum(middle.to(tl.int32, bitcast=True), low), high - 1)
    return high
