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
    peak = peaks.amax(dim=1, keepdim=True)
    total = (masses * (peaks - peak).exp()).sum(dim=1)
    return Survey(peak[:, 0], total.log(), counts.sum(dim=1, dtype=torch.int32))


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
