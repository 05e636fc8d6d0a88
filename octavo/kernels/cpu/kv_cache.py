"""The KV cache's blocks.

Keys are stored as [blocks, kv_heads, head_dim, slots] and values as [blocks, kv_heads, slots,
head_dim], with the last axis padded to whole panels. A block is then directly the right-hand side
of `multiply`, for the scores and for the output alike. bfloat16 lies in pairs along the third axis,
like a weight's.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.kernels.cpu import huge_pages
from octavo.kernels.cpu.elements import read, write
from octavo.kernels.cpu.jit import Pointer, helper
from octavo.kernels.cpu.program import Operation, Share
from octavo.kernels.cpu.runs import padded
from octavo.kernels.cpu.vectors import LANES
from octavo.kernels.interface import CacheShape, KVCache


class Blocks(NamedTuple):
    """A `KVCache`, for compiled code."""

    keys: Pointer
    values: Pointer
    block_size: int
    kv_heads: int
    head_dim: int
    per_word: int  # 2 if it is paired
    key_size: int  # of one head in one block, in what the pointers point to
    value_size: int
    key_stride: int  # from block to block
    value_stride: int

    @classmethod
    def of(cls, cache: KVCache, as_words: bool = False) -> "Blocks":
        keys = cache.keys
        values = cache.values
        per_word = keys.shape[-1]
        if as_words and per_word == 2:
            keys = keys.view(torch.uint32)
            values = values.view(torch.uint32)
        shape = cache.shape
        sizes = (shape.block_size, shape.kv_heads, shape.head_dim, per_word)
        strides = (keys.stride(1), values.stride(1), keys.stride(0), values.stride(0))
        return cls(keys, values, *sizes, *strides)


@helper
def head_of(blocks: Blocks, block: int, head: int) -> tuple[Pointer, Pointer]:
    """Where its keys and values start."""
    keys = blocks.keys + (block * blocks.key_stride + head * blocks.key_size)
    return keys, blocks.values + (block * blocks.value_stride + head * blocks.value_size)


class _Store(NamedTuple):
    rows: int
    keys: Pointer
    key_stride: int
    values: Pointer
    value_stride: int
    slots: Pointer
    blocks: Blocks


def allocate_cache(num_blocks: int, shape: CacheShape, dtype: torch.dtype) -> KVCache:
    is_paired = dtype == torch.bfloat16 and shape.block_size % 2 == shape.head_dim % 2 == 0
    per_word = 2 if is_paired else 1

    def allocate(depth: int, width: int) -> Tensor:
        size = (depth // per_word, math.ceil(width / LANES) * LANES, per_word)
        return huge_pages.empty((num_blocks, shape.kv_heads, *size), dtype)

    keys = allocate(shape.head_dim, shape.block_size)
    return KVCache(keys, allocate(shape.block_size, shape.head_dim), shape)


def store_kv(keys: Tensor, values: Tensor, cache: KVCache, slots: Tensor) -> None:
    blocks = Blocks.of(cache)
    _store(_Store(len(slots), keys, keys.stride(0), values, values.stride(0), slots, blocks))


@Operation
def _store(boxed: Pointer, share: Share) -> None:
    """Each head of a block has one writer, since its tokens share cache lines, and even words."""
    args: _Store = boxed[0]
    blocks = args.blocks
    for token in range(args.rows):
        if args.slots[token] < 0:
            continue
        block, offset = divmod(args.slots[token], blocks.block_size)
        for head in range(blocks.kv_heads):
            index = block * blocks.kv_heads + head
            if index % share.total == share.number:
                key = args.keys + token * args.key_stride + head * blocks.head_dim
                value = args.values + token * args.value_stride + head * blocks.head_dim
                _store_head(key, value, blocks, head_of(blocks, block, head), offset)


@helper
def _store_head(
    key: Pointer, value: Pointer, blocks: Blocks, head: tuple[Pointer, Pointer], offset: int
) -> None:
    pairs = blocks.per_word - 1  # as a shift and as a mask
    key_stride = padded(blocks.block_size) << pairs
    keys = head[0] + (offset << pairs)
    value_stride = padded(blocks.head_dim) << pairs
    values = head[1] + (offset >> pairs) * value_stride
    half = offset & pairs
    if not pairs and _are_finite(value, blocks.head_dim):  # nearly always; these loops are faster
        for i in range(blocks.head_dim):
            write(values, i, read(value, i))
        for i in range(blocks.head_dim):
            write(keys + i * key_stride, 0, read(key, i))
        return

    for i in range(blocks.head_dim):
        is_finite = np.isfinite(read(value, i))
        stored_key = read(key, i) if is_finite else np.float32(np.nan)
        write(keys, (i >> pairs) * key_stride + (i & pairs), stored_key)
        write(values, (i << pairs) + half, read(value, i) if is_finite else np.float32(0))
    if pairs:  # the other half is read with this one, even if it was never stored
        for i in range(blocks.head_dim):
            other = 2 * i + 1 - half
            if np.int32(values[other]) & 0x7F80 == 0x7F80:  # not finite
                values[other] = 0


@helper
def _are_finite(values: Pointer, count: int) -> bool:
    are_finite = True
    for i in range(count):
        are_finite &= np.isfinite(read(values, i))
    return are_finite
