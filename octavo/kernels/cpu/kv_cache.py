"""The KV cache's blocks.

Keys are stored as [blocks, kv_heads, head_dim, slots] and values as [blocks, kv_heads, slots,
head_dim], with the last axis padded to whole panels. A block is then directly the right-hand side
of `multiply`, for the scores and for the output alike.
"""

import math

import numpy as np
import torch
from torch import Tensor

from octavo.kernels.cpu.jit import Pointer, helper, integers, kernel, pointer, prange
from octavo.kernels.cpu.vectors import LANES
from octavo.kernels.interface import CacheShape, KVCache
from octavo.kernels.packing import FP8, to_fp8

# Storing only moves bits, so it sees each type as integers. These are all set in NaN and infinity.
_EXPONENT_BITS = {
    torch.float32: np.int32(0x7F800000),
    torch.bfloat16: np.int16(0x7F80),
    torch.float16: np.int16(0x7C00),
    FP8: np.int8(0x7F),  # with its mantissa, since it has no infinity
}
_NAN_BITS = -1  # all ones are a NaN in every float type

Cache = tuple[int, int, int, int, int]  # keys, values, block size, KV heads, head size


def allocate_cache(num_blocks: int, shape: CacheShape, dtype: torch.dtype) -> KVCache:
    slots = math.ceil(shape.block_size / LANES) * LANES
    head_dim = math.ceil(shape.head_dim / LANES) * LANES
    return KVCache(
        keys=torch.empty(num_blocks, shape.kv_heads, shape.head_dim, slots, dtype=dtype),
        values=torch.empty(num_blocks, shape.kv_heads, shape.block_size, head_dim, dtype=dtype),
        shape=shape,
    )


def store_kv(keys: Tensor, values: Tensor, cache: KVCache, slots: Tensor) -> None:
    if cache.keys.dtype == FP8:
        keys = to_fp8(keys)
        values = to_fp8(values)
    assert keys.dtype == values.dtype == cache.keys.dtype
    _store(
        (keys.data_ptr(), keys.stride(0), values.data_ptr(), values.stride(0)),
        cache_arguments(cache),
        _EXPONENT_BITS[keys.dtype],
        slots.data_ptr(),
        slots.numel(),
    )


def cache_arguments(cache: KVCache) -> Cache:
    shape = cache.shape
    keys = cache.keys.data_ptr()
    values = cache.values.data_ptr()
    return keys, values, shape.block_size, shape.kv_heads, shape.head_dim


@helper
def padded(size: int) -> int:
    return (size + LANES - 1) // LANES * LANES


@helper
def head_of_block(cache: Cache, element: np.generic, block: int, head: int) -> Pointer:
    """Where one head's keys and values start in a block."""
    keys, values, block_size, kv_heads, head_dim = cache
    index = block * kv_heads + head
    return (
        pointer(keys, element) + index * head_dim * padded(block_size),
        pointer(values, element) + index * block_size * padded(head_dim),
    )


@kernel
def _store(
    new: tuple[int, int, int, int], cache: Cache, exponent: np.integer, slots: int, tokens: int
) -> None:
    for token in prange(tokens):
        _store_token(np.intp(token), new, cache, exponent, slots)


@helper
def _store_token(
    token: int, new: tuple[int, int, int, int], cache: Cache, exponent: np.integer, slots: int
) -> None:
    keys, key_stride, values, value_stride = new
    _, _, block_size, kv_heads, head_dim = cache
    slot = integers(slots)[token]
    if slot < 0:
        return
    block, offset = divmod(slot, block_size)
    for head in range(kv_heads):
        key = pointer(keys, exponent) + token * key_stride + head * head_dim
        value = pointer(values, exponent) + token * value_stride + head * head_dim
        block_keys, block_values = head_of_block(cache, exponent, block, head)
        for i in range(head_dim):
            finite = (value[i] & exponent) != exponent
            block_keys[i * padded(block_size) + offset] = key[i] if finite else _NAN_BITS
            block_values[offset * padded(head_dim) + i] = value[i] if finite else 0
