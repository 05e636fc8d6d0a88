"""Ragged paged attention, over blocks of [kv_heads, slots, head_dim].

One kernel serves prefill, decode, encoders and cross-attention. A program takes one KV head and a
tile of (token, head) rows from one span, so grouped heads read each key once.
"""

import triton
import triton.language as tl

from octavo.kernels.triton.small_floats import from_fp8


@triton.jit
def _span_of_tile(query_starts, spans, tile, TILE_TOKENS: tl.constexpr):
    """Binary search. The tiles of span s are numbered from `query_starts[s] // TILE_TOKENS + s`."""
    low = 0
    high = spans
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(query_starts + middle) // TILE_TOKENS + middle <= tile
        low = tl.where(before, middle, low)
        high = tl.where(before, high, middle)
    return low


@triton.jit(
    do_not_specialize="query_starts kv_lengths tables spans short_span table_stride".split()
)
def attend(
    out,
    parts,
    log_totals,
    queries,
    key_cache,
    value_cache,
    query_starts,
    kv_lengths,
    tables,
    bias,
    spans,
    short_span,
    query_stride,
    table_stride,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    BIAS_REACH: tl.constexpr,
    SHORT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr,
):
    """If SHORT, it takes the spans of up to `short_span` tokens, and otherwise all the others."""
    TILE_TOKENS: tl.constexpr = TILE_ROWS // GROUP
    tile = tl.program_id(0)
    kv_head = tl.program_id(1)
    if SHORT:
        tiles_per_span = tl.cdiv(short_span, TILE_TOKENS)
        span = tile // tiles_per_span
        start = tl.load(query_starts + span)
        first_token = start + tile % tiles_per_span * TILE_TOKENS
    else:
        span = _span_of_tile(query_starts, spans, tile, TILE_TOKENS)
        start = tl.load(query_starts + span)
        first_token = start + (tile - start // TILE_TOKENS - span) * TILE_TOKENS
    end_token = tl.load(query_starts + span + 1)
    is_short = end_token - start <= short_span
    if (first_token >= end_token) | (is_short != SHORT):
        return
    kv_length = tl.load(kv_lengths + span)
    table = tables + span.to(tl.int64) * table_stride
    last_token = tl.minimum(first_token + TILE_TOKENS, end_token) - 1

    # Spare rows repeat the last token, so that every row has something to attend to.
    rows = tl.arange(0, TILE_ROWS)
    dims = tl.arange(0, TILE_DIM)
    in_head = dims[None, :] < HEAD_DIM
    tokens = tl.minimum(first_token + rows // GROUP, last_token)
    heads = kv_head * GROUP + rows % GROUP
    positions = kv_length - end_token + tokens
    sources = tokens.to(tl.int64) * query_stride + heads * HEAD_DIM
    query = tl.load(queries + sources[:, None] + dims[None, :], mask=in_head, other=0.0)

    # This program reads the keys in [low, high). Their tiles lie at the same positions for every
    # query, and one that a row cannot see adds exact zeros, so chunking changes no sum.
    low = 0
    if WINDOW > 0:
        oldest = tl.maximum(kv_length - end_token + first_token + 1 - WINDOW, 0)
        low = oldest // TILE_KEYS * TILE_KEYS
    high = kv_length
    if CAUSAL:
        high = kv_length - end_token + last_token + 1
    if SHORT:
        split_keys = tl.cdiv(high - low, tl.num_programs(2) * TILE_KEYS) * TILE_KEYS
        low += tl.program_id(2) * split_keys
        high = tl.minimum(high, low + split_keys)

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
        slots = (blocks * KV_HEADS + kv_head) * BLOCK_SIZE + key_positions % BLOCK_SIZE
        cells = slots[:, None] * HEAD_DIM + dims[None, :]  # [keys, dim]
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

    if SHORT:
        # A split with no keys must not divide by 0. Its low peak gives it no weight in the merge.
        total = tl.where(total == 0, 1.0, total)
    result = weighted / total[:, None]
    real = first_token + rows // GROUP <= last_token
    if SHORT and tl.num_programs(2) > 1:
        # [spans, short_span, heads, splits]
        places = (span * short_span + tokens - start) * (KV_HEADS * GROUP) + heads
        places = places * tl.num_programs(2) + tl.program_id(2)
        tl.store(log_totals + places, peak + tl.log(total), mask=real)
        part_cells = parts + places[:, None] * HEAD_DIM + dims[None, :]
        tl.store(part_cells, result, mask=real[:, None] & in_head)
    else:
        targets = tokens.to(tl.int64) * (KV_HEADS * GROUP) + heads
        out_cells = out + targets[:, None] * HEAD_DIM + dims[None, :]
        tl.store(out_cells, result.to(out.dtype.element_ty), mask=real[:, None] & in_head)


@triton.jit(do_not_specialize=["query_starts", "num_splits"])
def merge_splits(
    out,
    parts,
    log_totals,
    query_starts,
    num_splits,
    HEAD_DIM: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    TILE_DIM: tl.constexpr,
):
    """Averages the splits of one token's head, each weighted by its share of the softmax."""
    span = tl.program_id(0)
    index = tl.program_id(1)  # of the token in its span
    head = tl.program_id(2)
    short_span = tl.num_programs(1)
    num_heads = tl.num_programs(2)
    start = tl.load(query_starts + span)
    length = tl.load(query_starts + span + 1) - start
    if (index >= length) | (length > short_span):
        return
    splits = tl.arange(0, TILE_SPLITS)
    dims = tl.arange(0, TILE_DIM)
    cells = ((span * short_span + index) * num_heads + head) * num_splits + splits
    used = splits < num_splits
    logs = tl.load(log_totals + cells, mask=used, other=float("-inf"))
    weights = tl.exp(logs - tl.max(logs))
    inside = used[:, None] & (dims < HEAD_DIM)[None, :]
    values = tl.load(parts + cells[:, None] * HEAD_DIM + dims[None, :], mask=inside, other=0.0)
    merged = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights)
    target = ((start + index).to(tl.int64) * num_heads + head) * HEAD_DIM
    tl.store(out + target + dims, merged.to(out.dtype.element_ty), mask=dims < HEAD_DIM)
