"""Gumbel-max, with its noise made in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.kernels import noise

_TILE = 2048
_GAMMA = tl.constexpr(noise.GAMMA)
_MULTIPLIER_1 = tl.constexpr(noise.MULTIPLIER_1)
_MULTIPLIER_2 = tl.constexpr(noise.MULTIPLIER_2)
_MAX_UNIFORM = tl.constexpr(noise.MAX_UNIFORM)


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
