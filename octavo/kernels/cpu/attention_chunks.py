"""Attention's pass over the keys, chunk by chunk, with an online softmax.

Chunks lie at the same positions for every query, and a key that a row cannot see adds an exact 0.
So a row's result does not depend on which others pass with it.
"""

import math
from typing import NamedTuple

import numpy as np

from octavo.kernels.cpu.attention_arguments import (
    Attention,
    Run,
    Scoring,
    Scratch,
    late_scale,
    score_stride,
)
from octavo.kernels.cpu.exponentials import exponentiate, raised_peak
from octavo.kernels.cpu.jit import Pointer, cast, exp, helper, intp, is_null, item_size
from octavo.kernels.cpu.kv_cache import Blocks, head_of
from octavo.kernels.cpu.runs import copy_vector, padded, prefetch, scale_vector
from octavo.kernels.cpu.tile import multiply
from octavo.kernels.cpu.tile_code import TILE_ROWS
from octavo.kernels.cpu.vectors import LANES

_PARTS_PER_BLOCK = 16  # each row prefetches one
_KEYS_IN_L1 = 4 * LANES


class _Chunk(NamedTuple):
    head: int  # of the KV
    table: Pointer
    keys: Run  # from its very start, which may lie before a window
    blocks: Run  # those that are read
    coming: Run  # the next chunk's
    is_gathered: bool


@helper
def attend_keys(
    boxed: Pointer, scratch: Scratch, head: int, table: Pointer, rows: Run, keys: Run
) -> None:
    """Add these keys to the rows' running softmax and sums."""
    args: Attention = boxed[0]
    block_size = args.blocks.block_size
    blocks_per_chunk = args.chunk // block_size
    first_block = keys.start // block_size
    end_block = (keys.stop + block_size - 1) // block_size
    is_gathered = rows.stop - rows.start > TILE_ROWS  # wider tiles then pay for a copy
    for index in range(first_block - first_block % blocks_per_chunk, end_block, blocks_per_chunk):
        own = Run(max(index, first_block), min(index + blocks_per_chunk, end_block))
        coming = Run(own.stop, min(own.stop + blocks_per_chunk, end_block))
        positions = Run(index * block_size, min(own.stop * block_size, keys.stop))
        chunk = _Chunk(head, table, positions, own, coming, is_gathered)
        if is_gathered:
            _gather(boxed, scratch, chunk)
        _score(boxed, scratch, chunk, rows)
        _weigh(boxed, scratch, chunk, rows)
        _add_values(boxed, scratch, chunk, rows)


@helper
def _block(blocks: Blocks, chunk: _Chunk, index: int) -> tuple[Pointer, Pointer]:
    starts: tuple[Pointer, Pointer] = head_of(blocks, intp(chunk.table[index]), chunk.head)
    return starts


@helper
def _num_read(blocks: Blocks, chunk: _Chunk, index: int) -> int:
    """Of a block's slots."""
    return min(blocks.block_size, chunk.keys.stop - index * blocks.block_size)


@helper
def _gather(boxed: Pointer, scratch: Scratch, chunk: _Chunk) -> None:
    args: Attention = boxed[0]
    blocks = args.blocks
    slots = padded(blocks.block_size)
    depth = blocks.head_dim >> (blocks.per_word - 1)
    for place in range(chunk.blocks.stop - chunk.blocks.start):
        keys, values = _block(blocks, chunk, chunk.blocks.start + place)
        count = _num_read(blocks, chunk, chunk.blocks.start + place)
        for slot in range(0, count, LANES):
            target = scratch.keys + place * blocks.block_size + slot
            for i in range(depth):
                copy_vector(target + i * score_stride(args.chunk), keys + i * slots + slot)
        num_words = (count + blocks.per_word - 1) >> (blocks.per_word - 1)
        for i in range(0, num_words * padded(blocks.head_dim), LANES):
            copy_vector(scratch.values + place * blocks.value_size + i, values + i)


@helper
def _score(boxed: Pointer, scratch: Scratch, chunk: _Chunk, rows: Run) -> None:
    """scores = Q @ K^T"""
    args: Attention = boxed[0]
    blocks = args.blocks
    stride = score_stride(args.chunk)
    num_rows = rows.stop - rows.start
    queries = (scratch.queries + rows.start * blocks.head_dim, blocks.head_dim)
    scores = scratch.scores + (rows.start * stride - chunk.keys.start)  # by position
    if chunk.is_gathered:
        first_key = chunk.blocks.start * blocks.block_size
        count = padded(chunk.keys.stop - first_key)
        for start in range(0, count, _KEYS_IN_L1):
            out = (scores + first_key + start, stride)
            right = (scratch.keys + start, stride, LANES, scratch.keys + start)
            size = (num_rows, min(count - start, _KEYS_IN_L1) // LANES, blocks.head_dim)
            multiply(args.tile, out, queries, right, size, False)
        return
    slots = padded(blocks.block_size)
    for index in range(chunk.blocks.start, chunk.blocks.stop):
        keys, values = _block(blocks, chunk, index)
        out = (scores + index * blocks.block_size, stride)
        size = (num_rows, padded(_num_read(blocks, chunk, index)) // LANES, blocks.head_dim)
        multiply(args.tile, out, queries, (keys, slots, LANES, values), size, False)


@helper
def _weigh(boxed: Pointer, scratch: Scratch, chunk: _Chunk, rows: Run) -> None:
    """Turn scores into weights. Each step is a loop of its own, so that the rows overlap."""
    args: Attention = boxed[0]
    scoring = args.scoring
    stride = score_stride(args.chunk)
    width = padded(args.blocks.head_dim)
    num_vectors = padded(chunk.keys.stop - chunk.keys.start) // LANES
    is_plain = not scoring.soft_cap and is_null(scoring.bias)
    scale = late_scale(scoring)
    is_whole = chunk.keys.stop - chunk.keys.start == num_vectors * LANES
    is_past = not scoring.causal or chunk.keys.stop <= scratch.positions[rows.start]
    if not (is_plain and is_whole and is_past) or scoring.window:
        for row in range(rows.start, rows.stop):
            _adjust(boxed, scratch.scores + row * stride, chunk, row, scratch.positions[row])

    for row in range(rows.start, rows.stop):
        peak = raised_peak(scratch.scores + row * stride, num_vectors, scratch.peaks[row])
        if peak > scratch.peaks[row]:
            decay = exp((scratch.peaks[row] - peak) * scale)
            for i in range(0, width, LANES):
                scale_vector(scratch.sums + row * width + i, decay)
            scale_vector(scratch.totals + row * LANES, decay)
            scratch.peaks[row] = peak
    for row in range(rows.start, rows.stop):
        scores = scratch.scores + row * stride
        weights = cast(scores, scratch.queries)
        totals = scratch.totals + row * LANES
        exponentiate(weights, scores, num_vectors, scratch.peaks[row], scale, totals)
        if chunk.is_gathered:
            _prefetch(args.blocks, chunk, row - rows.start)


@helper
def _adjust(boxed: Pointer, scores: Pointer, chunk: _Chunk, row: int, position: int) -> None:
    """Cap and bias a row's scores, and mask the keys that it cannot see."""
    args: Attention = boxed[0]
    scoring = args.scoring
    count = chunk.keys.stop - chunk.keys.start
    distance = chunk.keys.start - position  # of the first key
    low = min(max(1 - scoring.window - distance, 0), count) if scoring.window else 0
    high = min(max(1 - distance, 0), count) if scoring.causal else count
    if scoring.soft_cap or not is_null(scoring.bias):
        head = chunk.head * args.group + row % args.group
        _cap_and_bias(scores + low, high - low, distance + low, head, scoring)
    for i in range(low):
        scores[i] = -np.inf
    for i in range(high, padded(count)):
        scores[i] = -np.inf


@helper
def _cap_and_bias(
    scores: Pointer, count: int, first_distance: int, head: int, scoring: Scoring
) -> None:
    scale, soft_cap, bias, reach = scoring[:4]
    for i in range(count):
        scores[i] *= np.float32(scale)
    if soft_cap:
        for i in range(count):
            scores[i] = soft_cap * math.tanh(scores[i] / soft_cap)
    if not is_null(bias):
        by_distance = bias + head * (2 * reach + 1) + reach
        for i in range(count):
            distance = min(max(first_distance + i, -reach), reach)
            scores[i] += by_distance[distance]


@helper
def _prefetch(blocks: Blocks, chunk: _Chunk, part: int) -> None:
    """A part of the next chunk. Blocks lie anywhere, so the hardware cannot foresee them."""
    index = chunk.coming.start + part // _PARTS_PER_BLOCK
    if index < chunk.coming.stop:
        keys, values = _block(blocks, chunk, index)
        size = blocks.value_size // _PARTS_PER_BLOCK
        start = part % _PARTS_PER_BLOCK * size
        for place in range(start, start + size, LANES):
            prefetch(keys + place)
            prefetch(values + place)


@helper
def _add_values(boxed: Pointer, scratch: Scratch, chunk: _Chunk, rows: Run) -> None:
    """sums += weights @ V"""
    args: Attention = boxed[0]
    blocks = args.blocks
    width = padded(blocks.head_dim)
    num_rows = rows.stop - rows.start
    sums = (scratch.sums + rows.start * width, width)
    weights = cast(scratch.scores + rows.start * score_stride(args.chunk), scratch.queries)
    stride = score_stride(args.chunk) * 4 // item_size(weights)
    if chunk.is_gathered:
        first_key = chunk.blocks.start * blocks.block_size
        size = (num_rows, width // LANES, chunk.keys.stop - first_key)
        right = (scratch.values, width, LANES, scratch.values)
        left = (weights + (first_key - chunk.keys.start), stride)
        multiply(args.tile, sums, left, right, size, True)
        return
    for index in range(chunk.blocks.start, chunk.blocks.stop):
        _, values = _block(blocks, chunk, index)
        coming = chunk.coming.start + index - chunk.blocks.start
        ahead = _block(blocks, chunk, coming)[0] if coming < chunk.coming.stop else values
        left = (weights + (index * blocks.block_size - chunk.keys.start), stride)
        size = (num_rows, width // LANES, _num_read(blocks, chunk, index))
        multiply(args.tile, sums, left, (values, width, LANES, ahead), size, True)
