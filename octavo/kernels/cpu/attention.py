"""Paged attention, cut into tasks: some tokens of one span, or of one cohort, under one KV head."""

import math

import numpy as np
import torch
from torch import Tensor

from octavo.kernels.cpu.atomics import fetch_add
from octavo.kernels.cpu.attention_arguments import (
    Attention,
    Layout,
    Run,
    Scoring,
    Scratch,
    late_scale,
    scratch_of,
    scratch_size,
)
from octavo.kernels.cpu.attention_chunks import attend_keys
from octavo.kernels.cpu.elements import read, write
from octavo.kernels.cpu.jit import Pointer, box, exp, helper, intp, is_null
from octavo.kernels.cpu.kv_cache import Blocks
from octavo.kernels.cpu.program import NO_FLOATS, NO_INDICES, Operation, Share
from octavo.kernels.cpu.runs import padded, vector_sum
from octavo.kernels.cpu.tile import left_dtype_for, tile_for
from octavo.kernels.cpu.tile_code import TILE_ROWS
from octavo.kernels.cpu.vectors import LANES
from octavo.kernels.interface import AttentionSpec, KVCache, PagedLayout

_TASK_ROWS = 32 * TILE_ROWS  # (token, head) pairs that pass over a chunk while it is in the cache
_CHUNK = 128  # keys, rounded up to whole blocks
_NO_PEAK = -1e30  # finite, since a row's first keys may all be masked


def attention(queries: Tensor, cache: KVCache, layout: PagedLayout, spec: AttentionSpec) -> Tensor:
    out = queries.new_empty(queries.shape)
    group = queries.shape[1] // cache.shape.kv_heads
    blocks = Blocks.of(cache, as_words=True)
    left_dtype = left_dtype_for(blocks.keys.dtype, queries.dtype)
    max_rows = max(_TASK_ROWS, group)
    chunk = math.ceil(_CHUNK / blocks.block_size) * blocks.block_size
    size = scratch_size(max_rows, chunk, blocks.head_dim)
    scratch = NO_FLOATS.new_empty((torch.get_num_threads(), size))
    _attention(
        Attention(
            len(queries),
            out,
            queries,
            queries.stride(0),
            group,
            blocks,
            _layout(layout, shares=not spec.window),
            _scoring(spec),
            tile_for(left_dtype, blocks.keys.dtype),
            max_rows,
            chunk,
            scratch.view(left_dtype),
            size,
        )
    )
    return out


def _layout(layout: PagedLayout, shares: bool) -> Layout:
    tables = layout.block_tables
    shared = layout.shared if shares and layout.shared is not None else [NO_INDICES] * 3
    spans = (len(layout.kv_lengths), layout.query_starts, layout.kv_lengths)
    return Layout(*spans, tables, tables.stride(0), *shared)


def _scoring(spec: AttentionSpec) -> Scoring:
    bias = NO_FLOATS if spec.distance_bias is None else spec.distance_bias
    reach = bias.shape[-1] // 2
    sinks = NO_FLOATS if spec.sinks is None else spec.sinks
    scale = float(spec.scale)
    return Scoring(scale, float(spec.soft_cap), bias, reach, spec.causal, spec.window, sinks)


@Operation
def _attention(boxed: Pointer, share: Share) -> None:
    """Every thread counts through all tasks, and runs those whose number it has drawn."""
    args: Attention = boxed[0]
    layout = args.layout
    kv_heads = args.blocks.kv_heads
    scratch = scratch_of(boxed, share.number)
    has_cohorts = not is_null(layout.members)
    # Larger tasks read the keys less often, but every thread should get two.
    step = max(args.rows * kv_heads // (2 * share.total), TILE_ROWS // args.group, 1)
    step = min(step, args.max_rows // args.group)

    task = 0
    drawn = fetch_add(share.counter, 1)
    for cohort in range(layout.num_spans if has_cohorts else 0):
        end = intp(layout.cohort_starts[cohort + 1])
        for first in range(layout.cohort_starts[cohort], end, step):
            for head in range(kv_heads):
                if task == drawn:
                    members = (layout.members + first, min(step, end - first))
                    _attend(boxed, scratch, head, members, (intp(0), intp(1)))
                    drawn = fetch_add(share.counter, 1)
                task += 1
    for span in range(layout.num_spans):
        if has_cohorts and layout.shared_lengths[span]:
            continue
        length = intp(layout.query_starts[span + 1] - layout.query_starts[span])
        for head in range(kv_heads):
            for first in range(0, length, step):
                if task == drawn:
                    alone = (box(np.int32(span)), intp(1))
                    _attend(boxed, scratch, head, alone, (first, min(step, length - first)))
                    drawn = fetch_add(share.counter, 1)
                task += 1


@helper
def _attend(
    boxed: Pointer, scratch: Scratch, head: int, members: tuple[Pointer, int], own: tuple[int, int]
) -> None:
    """`members` are spans and their count. Of each, `own` has the first token and the count."""
    args: Attention = boxed[0]
    layout = args.layout
    spans, num_spans = members
    first_token, num_tokens = own
    for index in range(num_spans * num_tokens):
        span = spans[index // num_tokens]
        token = layout.query_starts[span] + first_token + index % num_tokens
        position = layout.kv_lengths[span] - layout.query_starts[span + 1] + token
        _begin_rows(boxed, scratch, index * args.group, head, token, position)

    # A chunk is shared whole or not at all, so every row sums in the order that it would alone.
    rows_per_span = num_tokens * args.group
    shared = intp(0)
    if num_spans > 1:
        shared = layout.shared_lengths[spans[0]] // args.chunk * args.chunk
        table = layout.tables + spans[0] * layout.table_stride
        every_row = Run(intp(0), num_spans * rows_per_span)
        attend_keys(boxed, scratch, head, table, every_row, Run(intp(0), shared))
    for index in range(num_spans):
        rows = Run(index * rows_per_span, (index + 1) * rows_per_span)
        start = shared
        end = intp(layout.kv_lengths[spans[index]])
        if args.scoring.window:
            start = max(0, scratch.positions[rows.start] + 1 - args.scoring.window)
        if args.scoring.causal:
            end = scratch.positions[rows.stop - 1] + 1
        table = layout.tables + spans[index] * layout.table_stride
        attend_keys(boxed, scratch, head, table, rows, Run(start, end))
    _write_results(boxed, scratch, head, num_spans * rows_per_span)


@helper
def _begin_rows(
    boxed: Pointer, scratch: Scratch, first_row: int, kv_head: int, token: int, position: int
) -> None:
    """A row is one query head of one token."""
    args: Attention = boxed[0]
    head_dim = args.blocks.head_dim
    for index in range(args.group):
        row = first_row + index
        query = args.queries + token * args.token_stride + (kv_head * args.group + index) * head_dim
        for i in range(head_dim):
            write(scratch.queries, row * head_dim + i, read(query, i))
        for i in range(padded(head_dim)):
            scratch.sums[row * padded(head_dim) + i] = 0
        for i in range(LANES):
            scratch.totals[row * LANES + i] = 0
        scratch.peaks[row] = _NO_PEAK
        scratch.tokens[row] = token
        scratch.positions[row] = position


@helper
def _write_results(boxed: Pointer, scratch: Scratch, kv_head: int, num_rows: int) -> None:
    args: Attention = boxed[0]
    head_dim = args.blocks.head_dim
    num_heads = args.blocks.kv_heads * args.group
    scoring = args.scoring
    for row in range(num_rows):
        head = kv_head * args.group + row % args.group
        result = args.out + (scratch.tokens[row] * num_heads + head) * head_dim
        sums = scratch.sums + row * padded(head_dim)
        total = vector_sum(scratch.totals + row * LANES, intp(LANES))
        if not is_null(scoring.sinks):
            total += exp(scoring.sinks[head] - scratch.peaks[row] * late_scale(scoring))
        scale = np.float32(1) / total
        for i in range(head_dim):
            write(result, i, sums[i] * scale)
