"""The product with quantized panels.

A few rows multiply each code's value as it is decoded, in registers, and a group's scale multiplies
their sums. For more rows, a piece is unpacked once into the cache, for `tile.multiply`. The two
round differently, so batch invariance always unpacks.
"""

import math
from itertools import product
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from octavo.kernels.cpu import vectors
from octavo.kernels.cpu.dequantize import (
    ENCODINGS,
    SCALE_DTYPES,
    Source,
    each_input,
    each_run,
    scales_and_zeros,
)
from octavo.kernels.cpu.jit import Pointer, helper
from octavo.kernels.cpu.tile import add_products, first_that_fits, multiply, output_vector
from octavo.kernels.cpu.vectors import FLOATS, INT64, LANES
from octavo.kernels.packing import BITS, MIDDLES, PackedParameter

UNPACKED_DEPTH = 512  # `scratch` holds this many inputs of each panel

_FEW_ROWS = 4
# How many LANES-wide sums fit in registers, beside what decoding needs.
_MAX_SUMS = 16 if vectors.HAS_AVX512 else 4

# The most rows to multiply in registers. The indices of the encoding and of the scales' type, bits
# a code, the run, and the groups' count. The addresses of codes, groups, scales, zeros or 0, and
# row scales. It is flat, since no nested tuple enters a `prange`.
Quantized = tuple[int, int, int, int, int, int, int, int, int, int, int]


def quantized_arguments(weight: PackedParameter, inputs: int, batch_invariant: bool) -> Quantized:
    packing = weight.packing
    # No run crosses the start of a piece that is unpacked.
    run = math.gcd(packing.run if packing.num_groups > 1 else 0, UNPACKED_DEPTH)
    splits_bytes = run % 2 == 1 or inputs % 2 == 1
    return (
        0 if batch_invariant or splits_bytes else _FEW_ROWS,
        ENCODINGS.index(packing.encoding),
        SCALE_DTYPES.index(packing.scale_dtype),
        BITS[packing.encoding],
        run,
        packing.num_groups,
        weight.codes.tensor.data_ptr(),
        weight.groups.data_ptr(),
        weight.scales.tensor.data_ptr(),
        0 if weight.zeros is None else weight.zeros.tensor.data_ptr(),
        weight.row_scales.tensor.data_ptr(),
    )


@helper
def multiply_packed(
    out: tuple[Pointer, int],
    left: tuple[Pointer, int],
    right: tuple[Quantized, int, int],
    size: tuple[int, int, int],
    scratch: Pointer,
) -> None:
    """Like `tile.multiply`. `right` is the weight, the expert and the index of the first panel."""
    out_start, out_stride = out
    left_start, left_stride = left
    rows, panels, depth = size
    few_rows = right[0][0]
    if rows <= few_rows:
        panel = 0
        while panel < panels:
            source = _source(right, panel, 0, depth, depth)
            target = (out_start + panel * LANES, out_stride)
            panel += _multiply_in_registers(target, left, source, rows, panels - panel)
        return

    panel_stride = UNPACKED_DEPTH * LANES
    for k in range(0, depth, UNPACKED_DEPTH):
        count = min(UNPACKED_DEPTH, depth - k)
        for panel in range(panels):
            _unpack(scratch + panel * panel_stride, _source(right, panel, k, count, depth))
        unpacked = (scratch, LANES, panel_stride)
        multiply(out, (left_start + k, left_stride), unpacked, (rows, panels, count), k > 0)


@helper
def _source(
    right: tuple[Quantized, int, int], panel: int, first: int, count: int, depth: int
) -> tuple[int, ...]:
    """The fields of a `Source`, for `count` inputs from the even `first` on."""
    weight, expert, first_panel = right
    encoding, scale_type, bits, run, num_groups = weight[1:6]
    codes, groups, scales, zeros, row_scales = weight[6:]
    panel += first_panel
    panel_bytes = (depth * bits + 7) // 8 * LANES
    codes += panel * panel_bytes + first * bits // 8 * LANES
    num_bytes = (count * bits + 7) // 8
    groups += 4 * (expert * (depth + depth % 2) + first)
    place = (encoding, scale_type, codes, panel_bytes, num_bytes, (run * bits + 7) // 8)
    return (*place, groups, num_groups, panel, scales, zeros, row_scales)


@intrinsic
def _unpack(_: Any, out: Any, source: Any) -> Any:
    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        targets = builder.bitcast(args[0], FLOATS.as_pointer())
        source = Source(*cgutils.unpack_tuple(builder, args[1]))
        for run in each_run(builder, source):
            groups = [scales_and_zeros(builder, source, run, 0, i) for i in range(run.per_byte)]
            for index, part, [values] in each_input(builder, source, run, width=1):
                scales, zeros = groups[part]
                offsets = builder.fneg(builder.fmul(zeros, scales))  # LLVM hoists it
                weights = vectors.multiply_add(builder, values, scales, offsets)
                builder.store(weights, builder.gep(targets, [index]), align=4)

    return types.void(out, source), build


@intrinsic
def _multiply_in_registers(_: Any, out: Any, left: Any, source: Any, rows: Any, panels: Any) -> Any:
    """Run the widest tile that fits, and return how many panels it covered."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        out, left, source = (cgutils.unpack_tuple(builder, each) for each in args[:3])
        shapes = [
            (height, width) for height in range(1, _FEW_ROWS + 1) for width in _widths(height)
        ]

        def emit(height: int, width: int) -> None:
            _emit_tile(builder, height, width, out, left, Source(*source))

        return first_that_fits(builder, shapes, args[3], args[4], emit)

    return types.intp(out, left, source, types.intp, types.intp), build


def _widths(height: int) -> tuple[int, ...]:
    for width in (4, 2):
        if height * width <= _MAX_SUMS:
            return width, 1
    return (1,)


def _emit_tile(builder: Any, height: int, width: int, out: Any, left: Any, source: Source) -> None:
    """For each run, out += scale * (sum(x * value) - zero * sum(x))."""
    left_start, left_stride = left
    cells = list(product(range(height), range(width)))
    for cell in cells:
        builder.store(FLOATS(None), output_vector(builder, out, *cell), align=4)

    for run in each_run(builder, source):
        sums = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}
        x_sums = [cgutils.alloca_once_value(builder, FLOATS.element(0)) for _ in range(height)]
        for index, _, values in each_input(builder, source, run, width):
            column = builder.gep(left_start, [index])
            add_products(builder, sums, column, left_stride, values)
            for row, x_sum in enumerate(x_sums if MIDDLES[run.encoding] else []):
                x = builder.load(builder.gep(column, [builder.mul(INT64(row), left_stride)]))
                builder.store(builder.fadd(builder.load(x_sum), x), x_sum)

        for panel in range(width):
            scales, zeros = scales_and_zeros(builder, source, run, panel)
            for row, x_sum in enumerate(x_sums):
                minus_x = vectors.broadcast(builder, builder.fneg(builder.load(x_sum)))
                own = vectors.multiply_add(builder, zeros, minus_x, builder.load(sums[row, panel]))
                target = output_vector(builder, out, row, panel)
                total = vectors.multiply_add(builder, scales, own, builder.load(target, align=4))
                builder.store(total, target, align=4)
