"""Ragged paged attention, over blocks of [kv_heads, slots, head_dim].

One kernel serves prefill, decode, encoders and cross-attention. A program takes one KV head and a
tile of (token, head) rows from one span, so grouped heads read each key once. In decode,
several programs share a span's keys, or a small batch would leave most of the GPU idle.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.kernels.interface import AttentionSpec, KVCache, PagedLayout

_MIN_DOT = 16  # the smallest side that tensor cores multiply
_DECODE_PROGRAMS = 512  # a few for each multiprocessor
_MAX_SPLITS = 32
_LONG_PREFILL_ROWS = 256


def attention(queries: Tensor, cache: KVCache, layout: PagedLayout, spec: AttentionSpec) -> Tensor:
    tokens, heads, head_dim = queries.shape
    spans = len(layout.kv_lengths)
    kv_heads = cache.shape.kv_heads
    group = heads // kv_heads
    decoding = layout.max_query_length == 1
    bias = spec.distance_bias
    max_rows = layout.max_query_length * group
    tile_rows, tile_keys, options = _tiling(max_rows, head_dim, queries.dtype, bias is not None)
    tile_rows = max(tile_rows, triton.next_power_of_2(group))
    tile_dim = max(_MIN_DOT, triton.next_power_of_2(head_dim))

    # Neither grid depends on a span's length, which only the device knows.
    out = queries.new_empty(queries.shape)
    grid: tuple[int, ...]
    if decoding:
        max_keys = layout.block_tables.shape[1] * cache.shape.block_size
        splits_to_fill_gpu = _DECODE_PROGRAMS // (spans * kv_heads)
        splits = max(1, min(splits_to_fill_gpu, triton.cdiv(max_keys, tile_keys), _MAX_SPLITS))
        grid = (spans, kv_heads, splits)
        parts = out.new_empty((tokens, heads, splits, head_dim), dtype=torch.float32)
        log_totals = parts.new_empty((tokens, heads, splits))
    else:
        tile_tokens = tile_rows // group
        grid = (tokens // tile_tokens + spans, kv_heads)  # a span has at most one partial tile
        parts = None
        log_totals = None
    _attention[grid](
        out,
        parts,
        log_totals,
        queries,
        cache.keys,
        cache.values,
        layout.query_starts,
        layout.kv_lengths,
        layout.block_tables,
        bias,
        spans,
        queries.stride(0),
        layout.block_tables.stride(0),
        spec.scale,
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        BLOCK_SIZE=cache.shape.block_size,
        CAUSAL=spec.causal,
        WINDOW=spec.window,
        SOFT_CAP=spec.soft_cap,
        BIAS_REACH=0 if bias is None else bias.shape[1] // 2,
        DECODING=decoding,
        TILE_ROWS=tile_rows,
        TILE_KEYS=tile_keys,
        TILE_DIM=tile_dim,
        **options,
    )
    if decoding:
        _merge_splits[(tokens * heads,)](
            out,
            parts,
            log_totals,
            splits,
            HEAD_DIM=head_dim,
            TILE_SPLITS=_MAX_SPLITS,
            TILE_DIM=tile_dim,
        )
    return out


def _tiling(
    max_rows: int, head_dim: int, dtype: torch.dtype, is_biased: bool
) -> tuple[int, int, dict[str, int]]:
    """Rows and keys of a tile, and launch options, chosen so that no register spills."""
    if dtype == torch.float32:  # without tensor cores
        return _MIN_DOT, _MIN_DOT, {"num_warps": 8, "num_stages": 1}
    if head_dim > 128:
        rows = _MIN_DOT if max_rows <= _MIN_DOT else 32
        return rows, 32, {"num_warps": 8, "num_stages": 2}
    if max_rows <= _MIN_DOT:
        return _MIN_DOT, 64, {"num_warps": 4, "num_stages": 3}
    if max_rows <= _LONG_PREFILL_ROWS or is_biased:
        keys = 32 if head_dim > 64 else 64
        # Without maxnreg, ptxas would spill a little to fit one more program on a multiprocessor.
        return 64, keys, {"num_warps": 4, "num_stages": 2, "maxnreg": 255}
    return 128, 64, {"num_warps": 8, "num_stages": 2}  # two of Hopper's warp groups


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


@triton.jit(do_not_specialize=["query_starts", "kv_lengths", "tables", "spans", "table_stride"])
def _attention(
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
    DECODING: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr,
):
    TILE_TOKENS: tl.constexpr = TILE_ROWS // GROUP
    tile = tl.program_id(0)
    kv_head = tl.program_id(1)
    if DECODING:
        span = tile
        first_token = tl.load(query_starts + span)
    else:
        span = _span_of_tile(query_starts, spans, tile, TILE_TOKENS)
        start = tl.load(query_starts + span)
        first_token = start + (tile - start // TILE_TOKENS - span) * TILE_TOKENS
    end_token = tl.load(query_starts + span + 1)
    if first_token >= end_token:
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

    # This program reads the keys in [low, high).
    low = 0
    if WINDOW > 0:
        low = tl.maximum(kv_length - end_token + first_token + 1 - WINDOW, 0)
    high = kv_length
    if CAUSAL:
        high = kv_length - end_token + last_token + 1
    if DECODING:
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
        blocks = tl.load(table + key_positions // BLOCK_SIZE, mask=stored, other=0).to(tl.int64)
        slots = (blocks * KV_HEADS + kv_head) * BLOCK_SIZE + key_positions % BLOCK_SIZE
        cells = slots[:, None] * HEAD_DIM + dims[None, :]  # [keys, dim]
        keys = tl.load(key_cache + cells, mask=stored[:, None] & in_head, other=0.0)
        values = tl.load(value_cache + cells, mask=stored[:, None] & in_head, other=0.0)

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

    targets = tokens.to(tl.int64) * (KV_HEADS * GROUP) + heads
    real = first_token + rows // GROUP <= last_token
    if DECODING:
        targets = targets * tl.num_programs(2) + tl.program_id(2)
        # A split with no keys must not divide by 0. Its low peak gives it no weight in the merge.
        total = tl.where(total == 0, 1.0, total)
        tl.store(log_totals + targets, peak + tl.log(total), mask=real)
        cells = parts + targets[:, None] * HEAD_DIM + dims[None, :]
        tl.store(cells, weighted / total[:, None], mask=real[:, None] & in_head)
    else:
        result = (weighted / total[:, None]).to(out.dtype.element_ty)
        cells = out + targets[:, None] * HEAD_DIM + dims[None, :]
        tl.store(cells, result, mask=real[:, None] & in_head)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_splits(
    out,
    parts,
    log_totals,
    num_splits,
    HEAD_DIM: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    TILE_DIM: tl.constexpr,
):
    """Averages the splits of one token's head, each weighted by its share of the softmax."""
    head = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, TILE_SPLITS)
    dims = tl.arange(0, TILE_DIM)
    cells = head * num_splits + splits
    used = splits < num_splits
    logs = tl.load(log_totals + cells, mask=used, other=float("-inf"))
    weights = tl.exp(logs - tl.max(logs))
    inside = used[:, None] & (dims < HEAD_DIM)[None, :]
    values = tl.load(parts + cells[:, None] * HEAD_DIM + dims[None, :], mask=inside, other=0.0)
    merged = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(out + head * HEAD_DIM + dims, merged.to(out.dtype.element_ty), mask=dims < HEAD_DIM)
