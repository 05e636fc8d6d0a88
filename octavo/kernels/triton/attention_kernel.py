"""Ragged paged attention, over blocks of [kv_heads, slots, head_dim].

One kernel serves prefill, decode, encoders and cross-attention. A program takes one KV head and a
tile of (token, head) rows from one span, so grouped heads read each key once.
"""

import triton
import triton.language as tl

from octavo.kernels.triton.attention_loop import attend_keys, span_of_tile


@triton.jit(
    do_not_specialize=(
        "query_starts kv_lengths tables shared_lengths spans short_span num_parts table_stride"
    ).split()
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
    shared_lengths,
    bias,
    sinks,
    spans,
    short_span,
    num_parts,
    query_stride,
    table_stride,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    BIAS_REACH: tl.constexpr,
    SHORT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr,
):
    """If SHORT, it takes the spans of up to `short_span` tokens, and otherwise all the others.

    It skips a span's `shared_lengths`, if given. `attend_shared` makes the other parts of those.
    """
    TILE_TOKENS: tl.constexpr = TILE_ROWS // GROUP
    tile = tl.program_id(0)
    kv_head = tl.program_id(1)
    if SHORT:
        tiles_per_span = tl.cdiv(short_span, TILE_TOKENS)
        span = tile // tiles_per_span
        start = tl.load(query_starts + span)
        first_token = start + tile % tiles_per_span * TILE_TOKENS
    else:
        span = span_of_tile(query_starts, spans, tile, TILE_TOKENS)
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
    oldest = 0
    if shared_lengths is not None:
        low = tl.load(shared_lengths + span)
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

    peak, total, weighted = attend_keys(
        query, positions, heads, key_cache, value_cache, table, bias, low, high, oldest, scale,
        BLOCK_STRIDE, HEAD_DIM, BLOCK_SIZE, CAUSAL, WINDOW, SOFT_CAP, BIAS_REACH,
        TILE_ROWS, TILE_KEYS, TILE_DIM,
    )  # fmt: skip

    if sinks is not None:  # only the first split counts it
        sink = tl.where(tl.program_id(2) == 0, tl.load(sinks + heads), float("-inf"))
        decay = tl.exp(tl.minimum(peak - sink, 0.0))
        peak = tl.maximum(peak, sink)
        total = total * decay + tl.exp(sink - peak)
        weighted *= decay[:, None]
    if SHORT:
        # A split with no keys must not divide by 0. Its low peak gives it no weight in the merge.
        total = tl.where(total == 0, 1.0, total)
    result = weighted / total[:, None]
    real = first_token + rows // GROUP <= last_token
    if SHORT and num_parts > 1:
        # [spans, short_span, heads, parts]
        places = (span * short_span + tokens - start) * (KV_HEADS * GROUP) + heads
        places = places * num_parts + tl.program_id(2)
        tl.store(log_totals + places, peak + tl.log(total), mask=real)
        part_cells = parts + places[:, None] * HEAD_DIM + dims[None, :]
        tl.store(part_cells, result, mask=real[:, None] & in_head)
    else:
        targets = tokens.to(tl.int64) * (KV_HEADS * GROUP) + heads
        out_cells = out + targets[:, None] * HEAD_DIM + dims[None, :]
        tl.store(out_cells, result.to(out.dtype.element_ty), mask=real[:, None] & in_head)


@triton.jit(
    do_not_specialize=(
        "query_starts kv_lengths tables members cohort_starts shared_lengths"
        " spans short_span num_parts table_stride"
    ).split()
)
def attend_shared(
    parts,
    log_totals,
    queries,
    key_cache,
    value_cache,
    query_starts,
    kv_lengths,
    tables,
    members,
    cohort_starts,
    shared_lengths,
    bias,
    spans,
    short_span,
    num_parts,
    query_stride,
    table_stride,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    BIAS_REACH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr,
):
    """Cascade attention: a tile of a cohort reads its prefix, and fills its members' last parts."""
    TILE_TOKENS: tl.constexpr = TILE_ROWS // GROUP
    tile = tl.program_id(0)
    cohort = span_of_tile(cohort_starts, spans, tile, TILE_TOKENS)
    start = tl.load(cohort_starts + cohort)
    first = start + (tile - start // TILE_TOKENS - cohort) * TILE_TOKENS
    end = tl.minimum(first + TILE_TOKENS, tl.load(cohort_starts + cohort + 1))
    if first >= end:
        return
    leader = tl.load(members + first)
    table = tables + leader.to(tl.int64) * table_stride

    rows = tl.arange(0, TILE_ROWS)
    dims = tl.arange(0, TILE_DIM)
    in_head = dims[None, :] < HEAD_DIM
    own_spans = tl.load(members + tl.minimum(first + rows // GROUP, end - 1))
    heads = tl.program_id(1) * GROUP + rows % GROUP
    positions = tl.load(kv_lengths + own_spans) - 1
    sources = tl.load(query_starts + own_spans).to(tl.int64) * query_stride + heads * HEAD_DIM
    query = tl.load(queries + sources[:, None] + dims[None, :], mask=in_head, other=0.0)

    length = tl.load(shared_lengths + leader)
    split_keys = tl.cdiv(length, tl.num_programs(2) * TILE_KEYS) * TILE_KEYS
    low = tl.program_id(2) * split_keys
    high = tl.minimum(length, low + split_keys)
    peak, total, weighted = attend_keys(
        query, positions, heads, key_cache, value_cache, table, bias, low, high, 0, scale,
        BLOCK_STRIDE, HEAD_DIM, BLOCK_SIZE, False, 0, SOFT_CAP, BIAS_REACH,
        TILE_ROWS, TILE_KEYS, TILE_DIM,
    )  # fmt: skip

    total = tl.where(total == 0, 1.0, total)
    real = first + rows // GROUP < end
    places = own_spans * short_span * (KV_HEADS * GROUP) + heads
    places = (places + 1) * num_parts - tl.num_programs(2) + tl.program_id(2)
    tl.store(log_totals + places, peak + tl.log(total), mask=real)
    part_cells = parts + places[:, None] * HEAD_DIM + dims[None, :]
    tl.store(part_cells, weighted / total[:, None], mask=real[:, None] & in_head)


@triton.jit(do_not_specialize=["query_starts", "shared_lengths", "num_parts", "num_splits"])
def merge_splits(
    out,
    parts,
    log_totals,
    query_starts,
    shared_lengths,
    num_parts,
    num_splits,
    HEAD_DIM: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    TILE_DIM: tl.constexpr,
):
    """Averages the parts of one token's head, each weighted by its share of the softmax.

    A span that shares no prefix has only its own `num_splits`.
    """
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
    cells = ((span * short_span + index) * num_heads + head) * num_parts + splits
    if shared_lengths is not None:
        num_splits = tl.where(tl.load(shared_lengths + span) > 0, num_parts, num_splits)
    used = splits < num_splits
    logs = tl.load(log_totals + cells, mask=used, other=float("-inf"))
    weights = tl.exp(logs - tl.max(logs))
    inside = used[:, None] & (dims < HEAD_DIM)[None, :]
    values = tl.load(parts + cells[:, None] * HEAD_DIM + dims[None, :], mask=inside, other=0.0)
    merged = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights)
    target = ((start + index).to(tl.int64) * num_heads + head) * HEAD_DIM
    tl.store(out + target + dims, merged.to(out.dtype.element_ty), mask=dims < HEAD_DIM)
