"""Paged attention that reads blocks in place."""

import math

import numpy as np
import torch
from torch import Tensor

from octavo.kernels.cpu.jit import (
    ELEMENTS,
    Pointer,
    exp,
    floats,
    helper,
    integers,
    kernel,
    maximum,
    prange,
)
from octavo.kernels.cpu.kv_cache import Cache, cache_arguments, head_of_block, padded
from octavo.kernels.cpu.tile import TILE_ROWS, multiply, vector_sum
from octavo.kernels.cpu.vectors import LANES
from octavo.kernels.interface import AttentionSpec, KVCache, PagedLayout

# (token, head) pairs that pass over a block together, while it is in the L1 cache.
_TASK_ROWS = 4 * TILE_ROWS

# The kernels' arguments, as plain tuples, which Numba dispatches fastest. Tensors are addresses.
Queries = tuple[int, int, int, int]  # output, queries, token stride, heads per KV head
Layout = tuple[int, int, int, int, int]  # spans, query starts, KV lengths, tables, table stride
Scoring = tuple[float, float, int, int]  # scale, soft cap, bias table or 0, its reach
Mask = tuple[bool, int]  # causal, window


def attention(queries: Tensor, cache: KVCache, layout: PagedLayout, spec: AttentionSpec) -> Tensor:
    wide = queries.float()
    out = wide.new_empty(wide.shape)
    group = wide.shape[1] // cache.shape.kv_heads
    tables = layout.block_tables
    bias = spec.distance_bias
    bias_table = (0, 0) if bias is None else (bias.data_ptr(), bias.shape[1] // 2)
    _attention(
        torch.get_num_threads(),
        (out.data_ptr(), wide.data_ptr(), wide.stride(0), group),
        cache_arguments(cache),
        ELEMENTS[cache.keys.dtype],
        (
            layout.kv_lengths.numel(),
            layout.query_starts.data_ptr(),
            layout.kv_lengths.data_ptr(),
            tables.data_ptr(),
            tables.stride(0),
        ),
        (float(spec.scale), float(spec.soft_cap), *bias_table),
        (spec.causal, spec.window),
    )
    return out if wide is queries else out.to(queries.dtype)


@kernel
def _attention(
    threads: int,
    queries: Queries,
    cache: Cache,
    element: np.generic,
    layout: Layout,
    scoring: Scoring,
    mask: Mask,
) -> None:
    for thread in prange(threads):
        _attend_share(np.intp(thread), threads, queries, cache, element, layout, scoring, mask)


@helper
def _attend_share(
    thread: int,
    threads: int,
    queries: Queries,
    cache: Cache,
    element: np.generic,
    layout: Layout,
    scoring: Scoring,
    mask: Mask,
) -> None:
    """A task is a few tokens of one span under one KV head. Threads take them in turn."""
    spans, starts, kv_lengths, tables, table_stride = layout
    _, _, block_size, kv_heads, head_dim = cache
    _, _, _, group = queries
    tokens_per_task = max(1, _TASK_ROWS // group)
    longest = 0
    for span in range(spans):
        longest = max(longest, integers(kv_lengths)[span])
    row_size = padded(head_dim) + padded(longest) + padded(block_size)
    scratch = np.empty((tokens_per_task * group, row_size), np.float32)

    task = 0
    for span in range(spans):
        start = integers(starts)[span]
        end = integers(starts)[span + 1]
        kv_length = integers(kv_lengths)[span]
        table = integers(tables) + span * table_stride
        for head in range(kv_heads):
            for token in range(start, end, tokens_per_task):
                if task % threads == thread:
                    num_tokens = min(tokens_per_task, end - token)
                    position = kv_length - end + token
                    _attend(
                        (token, num_tokens, position),
                        head,
                        table,
                        kv_length,
                        scratch,
                        queries,
                        cache,
                        element,
                        scoring,
                        mask,
                    )
                task += 1


@helper
def _attend(
    tokens: tuple[int, int, int],
    kv_head: int,
    table: Pointer,
    kv_length: int,
    scratch: np.ndarray,
    queries: Queries,
    cache: Cache,
    element: np.generic,
    scoring: Scoring,
    mask: Mask,
) -> None:
    """One task. A row is one query head of one token."""
    first_token, num_tokens, first_position = tokens
    out, source, token_stride, group = queries
    _, _, block_size, kv_heads, head_dim = cache
    scale, _, _, _ = scoring
    rows = num_tokens * group
    stride = scratch.shape[1]
    # A scratch row holds a query (and later its output), then its scores.
    vectors = floats(scratch.ctypes.data)
    scores = vectors + padded(head_dim)
    start, _ = _visible(first_position, kv_length, mask)
    _, end = _visible(first_position + num_tokens - 1, kv_length, mask)
    first_block = start // block_size
    end_block = (end + block_size - 1) // block_size

    # scores = (scale * Q) @ K^T
    for row in range(rows):
        token = first_token + row // group
        head = kv_head * group + row % group
        query = floats(source) + token * token_stride + head * head_dim
        for i in range(head_dim):
            vectors[row * stride + i] = query[i] * np.float32(scale)
    for index in range(first_block, end_block):
        keys, _ = head_of_block(cache, element, table[index], kv_head)
        multiply(
            (scores + index * block_size, stride),
            (vectors, stride),
            (keys, padded(block_size), np.intp(LANES)),
            (rows, padded(block_size) // LANES, head_dim),
            False,
        )

    # weights = softmax(scores) where visible, and 0 elsewhere
    for row in range(rows):
        position = first_position + row // group
        head = kv_head * group + row % group
        low, high = _visible(position, kv_length, mask)
        weights = scores + row * stride
        _cap_and_bias(weights + low, high - low, low - position, head, scoring)
        _softmax(weights + low, high - low)
        for i in range(first_block * block_size, low):
            weights[i] = 0
        for i in range(high, end):
            weights[i] = 0

    # output = weights @ V
    for index in range(first_block, end_block):
        _, values = head_of_block(cache, element, table[index], kv_head)
        num_slots = min(block_size, end - index * block_size)
        multiply(
            (vectors, stride),
            (scores + index * block_size, stride),
            (values, padded(head_dim), np.intp(LANES)),
            (rows, padded(head_dim) // LANES, num_slots),
            index > first_block,
        )
    for row in range(rows):
        token = first_token + row // group
        head = kv_head * group + row % group
        result = floats(out) + (token * kv_heads * group + head) * head_dim
        for i in range(head_dim):
            result[i] = vectors[row * stride + i]


@helper
def _visible(position: int, kv_length: int, mask: Mask) -> tuple[int, int]:
    """The range of key positions that a query attends to."""
    causal, window = mask
    start = max(0, position + 1 - window) if window else 0
    end = position + 1 if causal else kv_length
    return start, end


@helper
def _cap_and_bias(
    scores: Pointer, count: int, first_distance: int, head: int, scoring: Scoring
) -> None:
    _, soft_cap, bias, reach = scoring
    if soft_cap:
        for i in range(count):
            scores[i] = soft_cap * math.tanh(scores[i] / soft_cap)
    if bias:
        by_distance = floats(bias) + head * (2 * reach + 1) + reach
        for i in range(count):
            distance = min(max(first_distance + i, -reach), reach)
            scores[i] += by_distance[distance]


@helper
def _softmax(scores: Pointer, count: int) -> None:
    peak = scores[0]
    for i in range(count):
        peak = maximum(peak, scores[i])
    for i in range(count):
        scores[i] = exp(scores[i] - peak)
    scale = np.float32(1) / vector_sum(scores, count)
    for i in range(count):
        scores[i] *= scale
