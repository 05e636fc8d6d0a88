"""Stores keys and values in blocks of [kv_heads, slots, head_dim]."""

import triton
import triton.language as tl
from torch import Tensor

from octavo.kernels.interface import KVCache
from octavo.kernels.triton.small_floats import as_bits, to_fp8


def store_kv(keys: Tensor, values: Tensor, cache: KVCache, slots: Tensor) -> None:
    tokens, kv_heads, head_dim = keys.shape
    _store_kv[(tokens,)](
        keys,
        values,
        as_bits(cache.keys),
        as_bits(cache.values),
        slots,
        keys.stride(0),
        values.stride(0),
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        BLOCK_SIZE=cache.shape.block_size,
        BLOCK_STRIDE=cache.keys.stride(0),
        TILE=triton.next_power_of_2(kv_heads * head_dim),
    )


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
    BLOCK_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        columns = tl.arange(0, TILE)
        inside = columns < KV_HEADS * HEAD_DIM
        rows = columns // HEAD_DIM * BLOCK_SIZE + slot % BLOCK_SIZE
        targets = slot // BLOCK_SIZE * BLOCK_STRIDE + rows * HEAD_DIM + columns % HEAD_DIM
        key = tl.load(keys + token * key_stride + columns, mask=inside)
        value = tl.load(values + token * value_stride + columns, mask=inside)
        finite = tl.abs(value.to(tl.float32)) < float("inf")
        key = tl.where(finite, key.to(tl.float32), float("nan"))
        value = tl.where(finite, value.to(tl.float32), 0.0)
        if key_cache.dtype.element_ty == tl.uint8:
            key = to_fp8(key)
            value = to_fp8(value)
        tl.store(key_cache + targets, key.to(key_cache.dtype.element_ty), mask=inside)
        tl.store(value_cache + targets, value.to(key_cache.dtype.element_ty), mask=inside)
