"""What the attention kernels share: finding a program's tile, and the pass over its keys."""

import triton
import triton.language as tl

from octavo.kernels.triton.small_floats import from_fp8


@triton.jit
def span_of_tile(query_starts, spans, tile, TILE_TOKENS: tl.constexpr):
    """Binary search. The tiles of span s are numbered from `query_starts[s] // TILE_TOKENS + s`."""
    low = 0
    high = spans
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(query_starts + middle) // TILE_TOKENS + middle <= tile
        low = tl.where(before, middle, low)
        high = tl.where(before, high, middle)
    return low


@triton.jit
def attend_keys(
    query,
    positions,
    heads,
    key_cache,
    value_cache,
    table,
    bias,
    low,
    high,
    oldest,
    scale,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    BIAS_REACH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr,
):
    """Each row's peak, total and weighted values over the keys in [low, high).

    Under a window, no key before `oldest` is read.
    """
    kv_head = tl.program_id(1)
    dims = tl.arange(0, TILE_DIM)
    in_head = dims[None, :] < HEAD_DIM

    # Online softmax. The peak starts finite, since a row's first keys may all be masked.
    peak = tl.full([TILE_ROWS], -1e30, tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    weighted = tl.zeros([TILE_ROWS, TILE_DIM], tl.float32)
    for first_key in range(low, high, TILE_KEYS):
        key_positions = first_key + tl.arange(0, TILE_KEYS)
        stored = key_positions < high
        if WINDOW > 0:
            stored = stored & (key_positions >= oldest)
        blocks = tl.load(table + key_positions // BLOCK_SIZE, mask=stored, other=0).to(tl.int64)
        rows = kv_head * BLOCK_SIZE + key_positions % BLOCK_SIZE
        cells = (blocks * BLOCK_STRIDE + rows * HEAD_DIM)[:, None] + dims[None, :]  # [keys, dim]
        keys = tl.load(key_cache + cells, mask=stored[:, None] & in_head, other=0)
        values = tl.load(value_cache + cells, mask=stored[:, None] & in_head, other=0)
        if keys.dtype == tl.uint8:
            keys = from_fp8(keys).to(query.dtype)
            values = from_fp8(values).to(query.dtype)

        # "ieee" keeps float32 from being rounded to TF32; 16-bit inputs are not affected.
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale  # [rows, keys]
        distances = key_positions[None, :] - positions[:, None]
        if SOFT_CAP > 0:  # tanh(x) = 2 * sigmoid(2x) - 1
            scores = SOFT_CAP * (2 * tl.sigmoid(scores * (2 / SOFT_CAP)) - 1)
        if BIAS_REACH > 0:
            clamped = tl.minimum(tl.maximum(distances, -BIAS_REACH), BIAS_REACH)
            scores += tl.load(bias + heads[:, None] * (2 * BIAS_REACH + 1) + BIAS_REACH + clamped)
        visible = stored[None, :]
        if CAUSAL:
            visible = visible & (distances <= 0)
        if WINDOW > 0:
            visible = visible & (distances > -WINDOW)
        scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp(scores - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        weighted = tl.dot(
            weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee"
        )
        peak = new_peak
    return peak, total, weighted
