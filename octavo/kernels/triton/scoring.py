"""What logprobs need from a row of logits, in one read and without a copy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.kernels.interface import Survey

_TILE = 4096


def survey(logits: Tensor, thresholds: Tensor) -> Survey:
    rows, width = logits.shape
    tiles = triton.cdiv(width, _TILE)
    peaks, masses = logits.new_empty((2, rows, tiles))
    counts = logits.new_empty((rows, tiles), dtype=torch.int32)
    thresholds = thresholds.contiguous()
    _survey_tiles[(rows, tiles)](
        peaks, masses, counts, logits, thresholds, logits.stride(0), width, TILE=_TILE
    )
    # torch would add the tiles up in an order that depends on the number of rows.
    found = Survey(logits.new_empty(rows), logits.new_empty(rows), counts.new_empty(rows))
    _merge_tiles[(rows,)](
        *found, peaks, masses, counts, TILES=tiles, TILE=triton.next_power_of_2(tiles), num_warps=1
    )
    return found


@triton.jit(do_not_specialize=["masses", "thresholds"])
def _survey_tiles(peaks, masses, counts, logits, thresholds, stride, width, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(1)
    tokens = tile * TILE + tl.arange(0, TILE)
    values = tl.load(logits + row * stride + tokens, mask=tokens < width, other=float("-inf"))
    peak = tl.max(values)
    shift = tl.where(peak == float("-inf"), 0.0, peak)  # a whole tile may be banned
    cell = row * tl.num_programs(1) + tile
    tl.store(peaks + cell, peak)
    tl.store(masses + cell, tl.sum(tl.exp(values - shift)))
    above = values > tl.load(thresholds + row)
    tl.store(counts + cell, tl.sum(above.to(tl.int32)))


@triton.jit(do_not_specialize=["masses"])
def _merge_tiles(
    row_peaks, log_sums, num_above, peaks, masses, counts, TILES: tl.constexpr, TILE: tl.constexpr
):
    row = tl.program_id(0)
    tiles = tl.arange(0, TILE)
    cells = row * TILES + tiles
    inside = tiles < TILES
    tile_peaks = tl.load(peaks + cells, mask=inside, other=float("-inf"))
    peak = tl.max(tile_peaks)
    total = tl.sum(tl.load(masses + cells, mask=inside, other=0.0) * tl.exp(tile_peaks - peak))
    tl.store(row_peaks + row, peak)
    tl.store(log_sums + row, tl.log(total))
    tl.store(num_above + row, tl.sum(tl.load(counts + cells, mask=inside, other=0)))
