"""The short causal convolution in front of the delta rule."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.kernels.recurrence import RecurrentState, ScanLayout
from octavo.kernels.triton.attention_loop import span_of_tile

_TILE_TOKENS = 8
_TILE_CHANNELS = 256


def convolve(x: Tensor, weights: Tensor, state: RecurrentState, layout: ScanLayout) -> Tensor:
    taps, channels = weights.shape
    spans = len(layout.sources)
    out = x.new_empty(x.shape, dtype=torch.float32)
    # A copy, since one program may overwrite the history that another has yet to read.
    pasts = state.histories.index_select(0, layout.sources)
    _convolve[(len(x) // _TILE_TOKENS + spans, triton.cdiv(channels, _TILE_CHANNELS))](
        out,
        x,
        weights,
        pasts,
        state.histories,
        layout.query_starts,
        layout.sources,
        layout.targets,
        spans,
        x.stride(0),
        CHANNELS=channels,
        TAPS=taps,
        TILE_TOKENS=_TILE_TOKENS,
        TILE_CHANNELS=_TILE_CHANNELS,
    )
    return out


@triton.jit(do_not_specialize=["query_starts", "sources", "targets", "spans"])
def _convolve(
    out,
    x,
    weights,
    pasts,
    histories,
    query_starts,
    sources,
    targets,
    spans,
    stride,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
):
    tile = tl.program_id(0)
    span = span_of_tile(query_starts, spans, tile, TILE_TOKENS)
    start = tl.load(query_starts + span)
    end = tl.load(query_starts + span + 1)
    first = start + (tile - start // TILE_TOKENS - span) * TILE_TOKENS
    if first >= end:
        return

    tokens = first.to(tl.int64) + tl.arange(0, TILE_TOKENS)[:, None]
    channels = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    inside = (tokens < end) & (channels < CHANNELS)
    oldest = tl.where(tl.load(sources + span) > 0, start - TAPS, start)  # before it, zeros
    slots = tl.load(targets + tokens, mask=tokens < end, other=0).to(tl.int64)

    total = tl.zeros((TILE_TOKENS, TILE_CHANNELS), tl.float32)
    for tap in tl.static_range(TAPS):
        inputs = tokens + (tap + 1 - TAPS)
        is_own = inputs >= start
        own = tl.load(x + inputs * stride + channels, mask=inside & is_own, other=0.0)
        past_cells = pasts + ((span + 1) * (TAPS - 1) + inputs - start) * CHANNELS + channels
        past = tl.load(past_cells, mask=inside & ~is_own & (inputs >= oldest), other=0.0)
        values = own.to(tl.float32) + past
        total += values * tl.load(weights + tap * CHANNELS + channels, channels < CHANNELS, 0.0)
        if tap > 0:
            cells = histories + (slots * (TAPS - 1) + tap - 1) * CHANNELS + channels
            tl.store(cells, values, mask=inside & (slots > 0))
    tl.store(out + tokens * CHANNELS + channels, total * tl.sigmoid(total), mask=inside)
