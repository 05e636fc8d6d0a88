"""Ragged paged attention and the KV store, over blocks of [kv_heads, slots, head_dim].

One kernel serves prefill, decode, encoders and cross-attention. A program takes one KV head and a
tile of (token, head) rows from one span, so grouped heads read each key once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.kernels.interface import AttentionSpec, KVCache, PagedLayout

_MIN_DOT = 16  # the smallest side that tensor cores multiply


def store_kv(keys: Tensor, values: Tensor, cache: KVCache, slots: Tensor) -> None:
    tokens, kv_heads, head_dim = keys.shape
    _store_kv[(tokens,)](
        keys,
        values,
        cache.keys,
        cache.values,
        slots,
        keys.stride(0),
        values.stride(0),
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        BLOCK_SIZE=cache.shape.block_size,
        TILE=triton.next_power_of_2(kv_heads * head_dim),
    )


def attention(queries: Tensor, cache: KVCache, layout: PagedLayout, spec: AttentionSpec) -> Tensor:
    tokens, heads, head_dim = queries.shape
    spans, kv_heads = len(layout.kv_lengths), cache.shape.kv_heads
    group = heads // kv_heads
    # A large tile would overflow shared memory with float32 or very wide heads.
    compact = queries.dtype == torch.float32 or head_dim > 128
    rows = _MIN_DOT if layout.max_query_length * group <= _MIN_DOT else 32 if compact else 64
    rows = max(rows, triton.next_power_of_2(group))
    tokens_per_tile = rows // group
    decoding = layout.max_query_length == 1
    bias = spec.distance_bias

    out = queries.new_empty(queries.shape)
    # Each span wastes less than one tile, which bounds the grid without reading any length.
    _attention[(spans if decoding else tokens // tokens_per_tile + spans, kv_heads)](
        out,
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
        TILE_ROWS=rows,
        TILE_KEYS=32 if compact else 64,
        TILE_DIM=max(_MIN_DOT, triton.next_power_of_2(head_dim)),
        num_stages=2,
    )
    return out


# Index tensors are slices of one buffer. Specialising on their alignment would recompile mid-run.
@triton.jit(do_not_specialize=["slots"])
def _store_kv(
    keys,
    values,
    key_cache,
    value_cache,
    slots,
    key_stride,
    value_stride,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        columns = tl.arange(0, TILE)
        inside = columns < KV_HEADS * HEAD_DIM
        heads = slot // BLOCK_SIZE * KV_HEADS + columns // HEAD_DIM
        targets = (heads * BLOCK_SIZE + slot % BLOCK_SIZE) * HEAD_DIM + columns % HEAD_DIM
        key = tl.load(keys + token * key_stride + columns, mask=inside)
        value = tl.load(values + token * value_stride + columns, mask=inside)
        finite = tl.abs(value.to(tl.float32)) < float("inf")
        key = tl.where(finite, key.to(tl.float32), float("nan")).to(key.dtype)
        tl.store(key_cache + targets, key, mask=inside)
        tl.store(value_cache + targets, tl.where(finite, value, tl.zeros_like(value)), mask=inside)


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
    tile, kv_head = tl.program_id(0), tl.program_id(1)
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
    rows, dims = tl.arange(0, TILE_ROWS), tl.arange(0, TILE_DIM)
    in_head = dims[None, :] < HEAD_DIM
    tokens = tl.minimum(first_token + rows // GROUP, last_token)
    heads = kv_head * GROUP + rows % GROUP
    positions = kv_length - end_token + tokens
    sources = tokens.to(tl.int64) * query_stride + heads * HEAD_DIM
    query = tl.load(queries + sources[:, None] + dims[None, :], mask=in_head, other=0.0)

    low = 0
    if WINDOW > 0:
        low = tl.maximum(kv_length - end_token + first_token + 1 - WINDOW, 0)
    high = kv_length
    if CAUSAL:
        high = kv_length - end_token + last_token + 1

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
        if SOFT_CAP > 0:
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

    targets = (tokens.to(tl.int64) * (KV_HEADS * GROUP) + heads) * HEAD_DIM
    real = (first_token + rows // GROUP <= last_token)[:, None] & in_head
    result = (weighted / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + targets[:, None] + dims[None, :], result, mask=real)
