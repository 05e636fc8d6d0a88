"""Top-k and top-p without a sort, and Gumbel-max with its noise made in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.kernels import noise

_TILE = 2048
_SEARCH_TILE = 8192
_INFINITY_BITS = tl.constexpr(0x7F800000)
_GAMMA = tl.constexpr(noise.GAMMA)
_MULTIPLIER_1 = tl.constexpr(noise.MULTIPLIER_1)
_MULTIPLIER_2 = tl.constexpr(noise.MULTIPLIER_2)
_MAX_UNIFORM = tl.constexpr(noise.MAX_UNIFORM)


def cutoffs(scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    rows, vocab_size = scores.shape
    out = scores.new_empty(rows)
    tile = min(triton.next_power_of_2(vocab_size), _SEARCH_TILE)
    _cutoffs[(rows,)](
        out, scores, top_k, top_p, scores.stride(0), VOCAB_SIZE=vocab_size, TILE=tile, num_warps=16
    )
    return out


def gumbel_argmax(scores: Tensor, floors: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    rows, vocab_size = scores.shape
    tiles = triton.cdiv(vocab_size, _TILE)
    peaks = scores.new_empty((rows, tiles))
    winners = scores.new_empty((rows, tiles), dtype=torch.int64)
    _tile_winners[(rows, tiles)](
        peaks, winners, scores, floors, seeds, positions, scores.stride(0), vocab_size, TILE=_TILE
    )
    return winners.gather(1, peaks.argmax(dim=1, keepdim=True))[:, 0]


@triton.jit
def _cutoffs(out, scores, top_k, top_p, stride, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr):
    """A score's depth is the bits of its magnitude. No score is above 0, so deeper means lower."""
    row = tl.program_id(0).to(tl.int64)
    scores += row * stride
    k = tl.load(top_k + row)
    p = tl.load(top_p + row)
    depth = tl.full([], _INFINITY_BITS, tl.int32)
    if k < VOCAB_SIZE:
        depth = _bisect(scores, depth, k.to(tl.float32), False, VOCAB_SIZE, TILE)
    if p < 1:
        mass = _weight(scores, depth, True, VOCAB_SIZE, TILE)
        depth = _bisect(scores, depth, p * mass, True, VOCAB_SIZE, TILE)
    tl.store(out + row, -depth.to(tl.float32, bitcast=True))


@triton.jit
def _bisect(
    scores, high, target, BY_MASS: tl.constexpr, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr
):
    """The least depth at which the weight reaches `target`. The row stays in the L2 cache."""
    low = tl.zeros_like(high)
    while low < high:
        middle = low + (high - low) // 2
        enough = _weight(scores, middle, BY_MASS, VOCAB_SIZE, TILE) >= target
        low = tl.where(enough, low, middle + 1)
        high = tl.where(enough, middle, high)
    return high


@triton.jit
def _weight(scores, depth, BY_MASS: tl.constexpr, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr):
    """The number, or the mass, of the tokens that lie no deeper than `depth`."""
    total = tl.zeros([TILE], tl.float32)
    for start in range(0, VOCAB_SIZE, TILE):
        tokens = start + tl.arange(0, TILE)
        values = tl.load(scores + tokens, mask=tokens < VOCAB_SIZE, other=float("nan"))
        kept = (values.to(tl.int32, bitcast=True) & 0x7FFFFFFF) <= depth
        total += tl.where(kept, tl.exp(values) if BY_MASS else 1.0, 0.0)
    return tl.sum(total)


@triton.jit
def _mix(z):
    z = (z ^ (z >> 30)) * _MULTIPLIER_1
    z = (z ^ (z >> 27)) * _MULTIPLIER_2
    return z ^ (z >> 31)


@triton.jit(do_not_specialize=["seeds", "positions"])
def _tile_winners(
    peaks, winners, scores, floors, seeds, positions, stride, vocab_size, TILE: tl.constexpr
):
    """The best noisy score in one tile of one row, and its token."""
    row = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(1)
    tokens = tile * TILE + tl.arange(0, TILE)
    seed = tl.load(seeds + row).to(tl.uint64, bitcast=True)
    key = _mix(_mix(seed) + (tl.load(positions + row) + 1).to(tl.uint64) * _GAMMA)
    bits = _mix(key + (tokens + 1).to(tl.uint64) * _GAMMA)
    u = tl.minimum(((bits >> 1) | 1).to(tl.float32) * 2.0**-63, _MAX_UNIFORM)
    # -log(1 - u), by its series where 1 - u would lose the digits of u.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    exponential = tl.where(u < 1 / 16, series, -tl.log(1 - u))

    noisy = tl.load(scores + row * stride + tokens, mask=tokens < vocab_size, other=float("-inf"))
    noisy = tl.where(noisy < tl.load(floors + row), float("-inf"), noisy)
    peak, winner = tl.max(noisy - tl.log(exponential), axis=0, return_indices=True)
    cell = row * tl.num_programs(1) + tile
    tl.store(peaks + cell, peak)
    tl.store(winners + cell, tl.minimum(tile * TILE + winner, vocab_size - 1))
