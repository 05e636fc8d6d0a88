"""Reads and writes float32 through a pointer to any float type, and converts rows between them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from octavo.kernels.cpu import vectors
from octavo.kernels.cpu.jit import Pointer, helper, is_null
from octavo.kernels.cpu.program import NO_INDICES, Operation, Share, rows_of
from octavo.kernels.packing import FP8_MAX


def converted(x: Tensor, dtype: torch.dtype, indices: Tensor | None = None) -> Tensor:
    """[rows, width], or those of its rows that `indices` name. Unlike torch, it can be replayed."""
    if x.dtype == dtype and indices is None:
        return x
    rows = len(x if indices is None else indices)
    out = x.new_empty((rows, x.shape[1]), dtype=dtype)
    picked = NO_INDICES if indices is None else indices
    _convert(_Conversion(rows, out, x, x.stride(0), picked, x.shape[1]))
    return out


class _Conversion(NamedTuple):
    rows: int
    out: Pointer
    x: Pointer
    x_stride: int
    indices: Pointer
    width: int


@Operation
def _convert(boxed: Pointer, share: Share) -> None:
    args: _Conversion = boxed[0]
    for row in rows_of(share, args.rows):
        source = args.x + picked_row(args.indices, row) * args.x_stride
        target = args.out + row * args.width
        for i in range(args.width):
            write(target, i, read(source, i))


@helper
def picked_row(indices: Pointer, row: int) -> int:
    return row if is_null(indices) else indices[row]


@intrinsic
def read(_: Any, base: Any, index: Any) -> Any:
    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        stored = builder.load(builder.gep(args[0], [args[1]]))
        if base.dtype == types.int16:
            return builder.fpext(builder.bitcast(stored, ir.HalfType()), ir.FloatType())
        if base.dtype == types.uint16:
            word = builder.shl(builder.zext(stored, vectors.INT32), vectors.INT32(16))
            return builder.bitcast(word, ir.FloatType())
        if base.dtype == types.uint8:
            return builder.uitofp(stored, ir.FloatType())
        assert base.dtype == types.float32
        return stored

    return types.float32(base, types.intp), build


@intrinsic
def write(_: Any, base: Any, index: Any, value: Any) -> Any:
    """Rounded to nearest, as torch does. FP8 saturates, like `to_fp8`."""

    def build(context: Any, builder: Any, __: Any, args: Any) -> None:
        if base.dtype == types.int8:
            signature = types.int8(types.float32)
            narrowed = context.compile_internal(builder, _to_fp8, signature, [args[2]])
        else:
            narrowed = vectors.narrowed(builder, args[2], base.dtype)
        builder.store(narrowed, builder.gep(args[0], [args[1]]))

    return types.void(base, types.intp, types.float32), build


def _to_fp8(value: np.float32) -> np.int8:
    if not np.isfinite(value):
        return np.int8(0x7F)
    sign = np.float32(value).view(np.int32) >> 24 & 0x80
    magnitude = np.minimum(np.abs(value), np.float32(FP8_MAX))
    if magnitude < 2**-6:  # subnormal, in steps of 2^-9
        return np.int8(sign | int(np.rint(magnitude * 2**9)))
    bits = np.float32(magnitude).view(np.int32)
    rounded = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20  # to three bits of mantissa, ties to even
    return np.int8(sign | rounded - ((127 - 7) << 3))
