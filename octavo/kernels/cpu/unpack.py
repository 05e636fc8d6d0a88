"""Unpacks a piece of a quantized panel into float32, for `tile.multiply` to read from the cache.

So every format shares the one product, and sums in its order.
"""

from collections.abc import Iterator, Sequence
from typing import Any, get_args

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from octavo.kernels.cpu import vectors
from octavo.kernels.cpu.jit import ELEMENTS, Pointer, floats, helper, integers, pointer
from octavo.kernels.cpu.vectors import BYTE, FLOATS, INT32, INT64, LANES
from octavo.kernels.packing import BITS, MIDDLES, Encoding, PackedParameter

_ENCODINGS: tuple[Encoding, ...] = get_args(Encoding)
_SCALE_DTYPES = list(ELEMENTS)

# The indices of the encoding and of the scales' type, bits a code, and the number of groups. Then
# the addresses of groups, scales, zeros or 0, and row scales.
Quantization = tuple[int, int, int, int, int, int, int, int]
NOT_QUANTIZED: Quantization = (0, 0, 0, 0, 0, 0, 0, 0)


def quantization_arguments(weight: PackedParameter) -> Quantization:
    packing = weight.packing
    return (
        _ENCODINGS.index(packing.encoding),
        _SCALE_DTYPES.index(packing.scale_dtype),
        BITS[packing.encoding],
        packing.num_groups,
        weight.groups.data_ptr(),
        weight.scales.tensor.data_ptr(),
        0 if weight.zeros is None else weight.zeros.tensor.data_ptr(),
        weight.row_scales.tensor.data_ptr(),
    )


@helper
def is_quantized(quantization: Quantization) -> bool:
    return quantization[2] > 0


@helper
def unpack(
    out: Pointer,
    codes: int,
    quantization: Quantization,
    where: tuple[int, int, int],
    count: int,
    depth: int,
) -> None:
    """out[count, LANES] = those inputs of one panel. `where` is its expert, index and first input.

    The first input is even. With 4 bits, an odd `count` is rounded up.
    """
    encoding, scale_type, bits, num_groups, groups, scales, zeros, row_scales = quantization
    expert, panel, first = where
    bytes_per_row = (depth * bits + 7) // 8
    _unpack(
        (encoding, scale_type),
        out,
        pointer(codes, np.uint8(0)) + (panel * bytes_per_row + first * bits // 8) * LANES,
        (count * bits + 7) // 8,
        integers(groups) + expert * (depth + depth % 2) + first,
        (scales, zeros, panel * num_groups),
        floats(row_scales) + panel * LANES,
    )


@intrinsic
def _unpack(
    _: Any, kinds: Any, out: Any, codes: Any, count: Any, groups: Any, tables: Any, row_scales: Any
) -> Any:
    """All formats are compiled at once: a branch costs less than a compilation for each."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        encoding_index, scale_type = cgutils.unpack_tuple(builder, args[0])
        for encoding in _cases(builder, encoding_index, _ENCODINGS):
            _emit_loop(builder, encoding, scale_type, *args[1:])

    return types.void(kinds, out, codes, types.intp, groups, tables, row_scales), build


def _emit_loop(
    builder: Any,
    encoding: Encoding,
    scale_type: Any,
    out: Any,
    codes: Any,
    num_bytes: Any,
    groups: Any,
    tables: Any,
    row_scales: Any,
) -> None:
    """weight = value * factor + offset. Those two stay in registers until the group changes."""
    per_byte = 8 // BITS[encoding]
    targets = builder.bitcast(out, FLOATS.as_pointer())
    current_group = cgutils.alloca_once_value(builder, INT32(-1))
    factor = cgutils.alloca_once(builder, FLOATS)
    offset = cgutils.alloca_once(builder, FLOATS)
    with cgutils.for_range(builder, num_bytes) as loop:
        address = builder.gep(codes, [builder.mul(loop.index, INT64(LANES))])
        vectors.prefetch(builder, address)
        packed = vectors.load(builder, address, BYTE)
        for part in range(per_byte):
            index = builder.add(builder.mul(loop.index, INT64(per_byte)), INT64(part))
            group = builder.load(builder.gep(groups, [index]))
            is_new = builder.icmp_signed("!=", group, builder.load(current_group))
            with builder.if_then(is_new, likely=False):
                scales, zeros = _load_group(builder, encoding, scale_type, tables, group)
                scales = builder.fmul(
                    scales, vectors.load_floats(builder, row_scales, types.float32)
                )
                builder.store(group, current_group)
                builder.store(scales, factor)
                builder.store(builder.fneg(builder.fmul(zeros, scales)), offset)
            value = _decode(builder, packed, encoding, shift=4 * part)
            weight = vectors.multiply_add(
                builder, value, builder.load(factor), builder.load(offset)
            )
            builder.store(weight, builder.gep(targets, [index]), align=4)


def _load_group(
    builder: Any, encoding: Encoding, scale_type: Any, tables: Any, group: Any
) -> tuple[Any, Any]:
    """Its scales and its zeros, as float32."""
    scale_table, zero_table, first_group = cgutils.unpack_tuple(builder, tables)
    index = builder.mul(builder.add(first_group, builder.sext(group, INT64)), INT64(LANES))

    def address(table: Any, itemsize: int) -> Any:
        place = builder.add(table, builder.mul(index, INT64(itemsize)))
        return builder.inttoptr(place, cgutils.voidptr_t)

    scales = cgutils.alloca_once(builder, FLOATS)
    for dtype in _cases(builder, scale_type, _SCALE_DTYPES):
        element = numba.typeof(ELEMENTS[dtype])
        loaded = vectors.load_floats(builder, address(scale_table, dtype.itemsize), element)
        builder.store(loaded, scales)
    zeros = cgutils.alloca_once_value(builder, vectors.splat(FLOATS, MIDDLES[encoding]))
    with builder.if_then(cgutils.is_not_null(builder, zero_table)):
        stored = vectors.load(builder, address(zero_table, 1), BYTE)
        builder.store(vectors.from_unsigned(builder, stored), zeros)
    return builder.load(scales), builder.load(zeros)


def _decode(builder: Any, packed: Any, encoding: Encoding, shift: int) -> Any:
    if encoding == "fp8":
        return vectors.from_fp8(builder, packed)
    if encoding == "fp4":
        return vectors.from_fp4(builder, packed, shift)
    return vectors.from_unsigned(builder, packed, shift, BITS[encoding])


def _cases(builder: Any, index: Any, choices: Sequence[Any]) -> Iterator[Any]:
    """A switch. What the caller emits for a choice runs if `index` is that choice's."""
    for number, choice in enumerate(choices):
        with builder.if_then(builder.icmp_signed("==", index, INT64(number))):
            yield choice
