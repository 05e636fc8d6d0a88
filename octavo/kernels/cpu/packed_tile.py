"""The product with quantized panels.

A run of inputs shares a group, whose scale and zero apply to the run's sum and not to each weight.
A few rows decode the codes in registers. For more rows, a piece is decoded once into the cache.
Both sum the same values in the same order, so results stay independent of the batch.
"""

import math
from itertools import product
from typing import Any, NamedTuple

import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from octavo.kernels.cpu import vectors
from octavo.kernels.cpu.dequantize import (
    DECODED,
    ENCODINGS,
    SCALE_DTYPES,
    Codes,
    Groups,
    each_input,
    scales_and_zeros,
)
from octavo.kernels.cpu.jit import Pointer, Routine, address_of, box, call, helper
from octavo.kernels.cpu.tile import multiply, tile_for
from octavo.kernels.cpu.tile_code import TILE_ROWS, add_products, largest_that_fits, output_vector
from octavo.kernels.cpu.vectors import FLOATS, INT64, LANES
from octavo.kernels.packing import BITS, MIDDLES, PackedParameter

PIECE_DEPTH = 512  # `scratch` holds this many inputs of each panel

_PIECE_BYTES = PIECE_DEPTH * LANES * 4


class Quantized(NamedTuple):
    """A `PackedParameter`, for compiled code."""

    encoding: int
    bits: int  # of a code
    codes: int  # their address
    groups: Groups  # of the first panel
    add_runs: int  # the addresses of `_add_runs`,
    float_tile: int  # and of the tile for decoded weights


Right = tuple[Quantized, int, int]  # the weight, the expert, and the index of the first panel

_MATRIX = types.Tuple([types.CPointer(types.float32), types.intp])
_SIZES = [types.UniTuple(types.intp, count) for count in (3, len(Groups._fields), 3)]
_RUNS = types.CPointer(types.Tuple([_MATRIX, _MATRIX, *_SIZES]))


def quantized_arguments(weight: PackedParameter) -> Quantized:
    packing = weight.packing
    groups = Groups(
        run=math.gcd(packing.run if packing.num_groups > 1 else 0, PIECE_DEPTH),
        table=weight.groups.data_ptr(),
        count=packing.num_groups,
        panel=0,
        scales=weight.scales.tensor.data_ptr(),
        zeros=0 if weight.zeros is None else weight.zeros.tensor.data_ptr(),
        row_scales=weight.row_scales.tensor.data_ptr(),
        scale_type=SCALE_DTYPES.index(packing.scale_dtype),
        middle=MIDDLES[packing.encoding],
    )
    encoding = ENCODINGS.index(packing.encoding)
    routines = (_add_runs.address(_RUNS), tile_for(torch.float32, torch.float32))
    codes = weight.codes.tensor.data_ptr()
    return Quantized(encoding, BITS[packing.encoding], codes, groups, *routines)


@helper
def multiply_packed(
    out: tuple[Pointer, int],
    left: tuple[Pointer, int],
    right: Right,
    size: tuple[int, int, int],
    scratch: Pointer,
) -> None:
    """Like `tile.multiply`."""
    out_start, out_stride = out
    left_start, left_stride = left
    rows, panels, depth = size
    for row in range(rows):
        for column in range(panels * LANES):
            out_start[row * out_stride + column] = 0
    weight, _, _ = right
    codes, groups = _locate(right, 0, 0, depth)
    has_runs = groups[0] % LANES == 0 and depth % LANES == 0  # GPTQ's activation order has none
    if has_runs and rows <= TILE_ROWS:
        call(weight.add_runs, (box((out, left, codes, groups, size)),))
        return

    for k in range(0, depth, PIECE_DEPTH):
        count = min(PIECE_DEPTH, depth - k)
        for panel in range(panels):
            codes, groups = _locate(right, panel, k, depth)
            _decode_piece(scratch + panel * PIECE_DEPTH * LANES, codes, groups, count, has_runs)
        piece = (left_start + k, left_stride)
        if has_runs:
            _, groups = _locate(right, 0, k, depth)
            decoded = (DECODED, address_of(scratch), _PIECE_BYTES)
            call(weight.add_runs, (box((out, piece, decoded, groups, (rows, panels, count))),))
        else:
            weights = (scratch, LANES, PIECE_DEPTH * LANES, scratch)
            multiply(weight.float_tile, out, piece, weights, (rows, panels, count), k > 0)


@helper
def _locate(right: Right, panel: int, first: int, depth: int) -> tuple[Any, Any]:
    """The fields of `Codes` and of `Groups`, from the even input `first` on."""
    weight, expert, first_panel = right
    encoding, bits, address = weight[:3]
    run, table, count = weight.groups[:3]
    panel += first_panel
    panel_bytes = (depth * bits + 7) // 8 * LANES
    address += panel * panel_bytes + first * bits // 8 * LANES
    table += 4 * (expert * (depth + depth % 2) + first)
    return (encoding, address, panel_bytes), (run, table, count, panel, *weight.groups[4:])


@Routine
def _add_runs(boxed: Pointer) -> None:
    out, left, codes, groups, size = boxed[0]
    out_start, out_stride = out
    left_start, left_stride = left
    encoding, address, panel_bytes = codes
    rows, panels, depth = size
    for row in range(0, rows, TILE_ROWS):
        panel = 0
        while panel < panels:
            panel += _largest_tile(
                (out_start + row * out_stride + panel * LANES, out_stride),
                (left_start + row * left_stride, left_stride),
                (encoding, address + panel * panel_bytes, panel_bytes),
                (*groups[:3], groups[3] + panel, *groups[4:]),
                (min(rows - row, TILE_ROWS), panels - panel, depth),
            )


@intrinsic
def _decode_piece(_: Any, out: Any, codes: Any, groups: Any, count: Any, unscaled: Any) -> Any:
    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        targets = builder.bitcast(args[0], FLOATS.as_pointer())
        codes = Codes(*cgutils.unpack_tuple(builder, args[1]))
        groups = Groups(*cgutils.unpack_tuple(builder, args[2]))
        for index, [values] in each_input(builder, codes, INT64(0), args[3], width=1):
            target = builder.gep(targets, [index])
            builder.store(values, target, align=4)
            with builder.if_then(builder.not_(args[4])):
                scales, zeros = scales_and_zeros(builder, groups, 0, index)
                builder.store(builder.fmul(builder.fsub(values, zeros), scales), target, align=4)

    return types.void(out, codes, groups, types.intp, types.boolean), build


@intrinsic
def _largest_tile(_: Any, out: Any, left: Any, codes: Any, groups: Any, size: Any) -> Any:
    """Run the widest tile that fits `size`, and return how many panels it covered."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        *operands, (rows, panels, depth) = (cgutils.unpack_tuple(builder, each) for each in args)

        def emit(height: int, width: int) -> None:
            _emit_tile(builder, height, width, operands, depth)

        return largest_that_fits(builder, rows, panels, emit)

    return types.intp(out, left, codes, groups, size), build


def _emit_tile(builder: Any, height: int, width: int, operands: list[Any], depth: Any) -> None:
    """For each run, out += scale * (sum(x * value) - zero * sum(x))."""
    out, (left, left_stride), codes, groups = operands
    codes = Codes(*codes)
    groups = Groups(*groups)
    cells = list(product(range(height), range(width)))
    with cgutils.for_range_slice(builder, INT64(0), depth, groups.run) as (start, _):
        end = builder.add(start, groups.run)
        end = builder.select(builder.icmp_signed("<", end, depth), end, depth)
        sums = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}
        for index, values in each_input(builder, codes, start, end, width):
            add_products(builder, sums, builder.gep(left, [index]), left_stride, values)

        num_vectors = builder.udiv(builder.sub(end, start), INT64(LANES))
        negated_xs = []
        for row in range(height):
            first = builder.gep(left, [builder.add(start, builder.mul(INT64(row), left_stride))])
            negated_xs.append(builder.fneg(vectors.total(builder, first, num_vectors)))
        for panel in range(width):
            scales, zeros = scales_and_zeros(builder, groups, panel, start)
            for row, negated in enumerate(negated_xs):
                own = vectors.multiply_add(builder, zeros, negated, builder.load(sums[row, panel]))
                target = output_vector(builder, out, row, panel)
                total = vectors.multiply_add(builder, scales, own, builder.load(target, align=4))
                builder.store(total, target, align=4)
