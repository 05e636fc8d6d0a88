"""The product in int8, for `quantization="int8"`: rows are rounded too, each by itself.

A row becomes a block of 32-bit words for every `GROUP` inputs: their codes, their scale, and the
integer that takes the weights' zero back out. A weight's word holds four inputs of one output.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from octavo.kernels.cpu import dots, vectors
from octavo.kernels.cpu.elements import picked_row, read
from octavo.kernels.cpu.jit import Pointer
from octavo.kernels.cpu.panels import Panels
from octavo.kernels.cpu.program import NO_FLOATS, NO_INDICES, Operation, Share, rows_of
from octavo.kernels.cpu.tile_code import (
    Operands,
    add_dots,
    begin_sums,
    offset,
    panel_rows,
    prefetch_step,
    store_sums,
)
from octavo.kernels.cpu.vectors import BYTE, FLOATS, INT32, INT64, LANES, WORDS, splat
from octavo.kernels.packing import MIDDLES, Packed

GROUP = 2 * LANES
PER_WORD = 4
_SCALE = GROUP // PER_WORD  # places in a block
_CORRECTION = _SCALE + 1
BLOCK_WORDS = _CORRECTION + 1
MAX_INT8_SUMS = 12 if vectors.HAS_AVX512 else 4  # each takes a register of floats too
_BYTES = ir.VectorType(BYTE, LANES)


class Int8Panels:
    """Implements `Parameter` for what `quantize` makes: int8, with one scale for each output."""

    narrowed_to = None

    def __init__(self, codes: Panels) -> None:
        """`codes` has columns for whole groups."""
        self.codes = codes
        self.scales = torch.zeros(len(codes.tensor) * LANES, dtype=torch.float32)

    @property
    def storage(self) -> list[Tensor]:
        return [self.codes.tensor, self.scales]

    def write(self, at: slice, values: Packed) -> None:
        self.codes.write(at, F.pad(values.codes, (0, -values.codes.shape[1] % GROUP)))
        self.scales[at] = (values.scales * values.row_scales)[:, 0]


class _Rounding(NamedTuple):
    rows: int
    out: Pointer
    x: Pointer
    x_stride: int
    indices: Pointer
    width: int
    scratch: Pointer


def rounded(x: Tensor, indices: Tensor | None = None) -> Tensor:
    """[rows, width], or those of its rows that `indices` name, as [rows, words] int32."""
    rows = len(x if indices is None else indices)
    width = x.shape[1]
    out = NO_INDICES.new_empty((rows, -(-width // GROUP) * BLOCK_WORDS))
    scratch = NO_FLOATS.new_empty((torch.get_num_threads(), GROUP))
    picked = NO_INDICES if indices is None else indices
    _round(_Rounding(rows, out, x, x.stride(0), picked, width, scratch))
    return out


@Operation
def _round(boxed: Pointer, share: Share) -> None:
    args: _Rounding = boxed[0]
    num_groups = (args.width + GROUP - 1) // GROUP
    last = args.scratch + share.number * GROUP
    for row in rows_of(share, args.rows):
        source = args.x + picked_row(args.indices, row) * args.x_stride
        blocks = args.out + row * num_groups * BLOCK_WORDS
        for group in range(args.width // GROUP):
            _round_group(blocks + group * BLOCK_WORDS, source + group * GROUP)
        if args.width % GROUP:
            first = args.width - args.width % GROUP
            for i in range(GROUP):
                last[i] = read(source, first + i) if first + i < args.width else np.float32(0)
            _round_group(blocks + (num_groups - 1) * BLOCK_WORDS, last)


@intrinsic
def _round_group(_: Any, block: Any, values: Any) -> Any:
    """The scale fits the sums of neighbours into a code too, so `dots.int8` never saturates.

    Outliers set nearly every scale, and then that costs no precision. NaN reaches the scale.
    """

    def build(_: Any, builder: Any, __: Any, args: Any) -> None:
        starts = [builder.gep(args[1], [INT64(start)]) for start in (0, LANES)]
        halves = [vectors.load_floats(builder, start, values.dtype) for start in starts]
        neighbours = vectors.BUTTERFLY[-1]
        sums = [builder.fadd(x, builder.shuffle_vector(x, x, neighbours)) for x in halves]
        # Without its sign, a float's bits sort as it does, and NaN's come last.
        peaks = WORDS(None)
        for each in halves + sums:
            magnitudes = builder.and_(builder.bitcast(each, WORDS), splat(WORDS, 2**31 - 1))
            peaks = _larger(builder, peaks, magnitudes)
        for partners in vectors.BUTTERFLY:
            peaks = _larger(builder, peaks, builder.shuffle_vector(peaks, peaks, partners))
        peaks = _larger(builder, peaks, builder.bitcast(splat(FLOATS, 1e-30), WORDS))
        peaks = builder.bitcast(peaks, FLOATS)

        inverse = builder.fdiv(splat(FLOATS, 127), peaks)
        total = WORDS(None)
        for index, half in enumerate(halves):
            # Adding this leaves the nearest integer in the low bits.
            biased = vectors.multiply_add(builder, half, inverse, splat(FLOATS, 1.5 * 2**23))
            codes = builder.trunc(builder.bitcast(biased, WORDS), _BYTES)
            vectors.store(builder, codes, builder.gep(args[0], [INT64(index * LANES // PER_WORD)]))
            total = builder.add(total, builder.sext(codes, WORDS))
        for partners in vectors.BUTTERFLY:
            total = builder.add(total, builder.shuffle_vector(total, total, partners))
        scales = builder.bitcast(builder.fmul(peaks, splat(FLOATS, 1 / 127)), WORDS)
        corrections = builder.mul(total, splat(WORDS, -MIDDLES["int8"]))
        for place, lanes in ((_SCALE, scales), (_CORRECTION, corrections)):
            word = builder.extract_element(lanes, INT32(0))
            builder.store(word, builder.gep(args[0], [INT64(place)]))

    return types.void(block, values), build


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed(">", a, b), a, b)


def emit_int8_tile(builder: Any, height: int, width: int, operands: Operands) -> None:
    """For each group, out += scale * the exact sum in integers."""
    totals = begin_sums(builder, operands, height, width)

    def broadcast(block: Any, row: int, place: int) -> Any:
        own = offset(builder, block, row, operands.left_stride)
        return vectors.broadcast(builder, builder.load(builder.gep(own, [INT64(place)])))

    steps = INT64(GROUP // PER_WORD)
    with cgutils.for_range(builder, builder.udiv(operands.depth, INT64(GROUP))) as group:
        block = builder.gep(operands.left, [builder.mul(group.index, INT64(BLOCK_WORDS))])
        sums = {}
        for row, panel in totals:
            correction = broadcast(block, row, _CORRECTION)
            sums[row, panel] = cgutils.alloca_once_value(builder, correction)
        with cgutils.for_range(builder, steps) as loop:
            step = builder.add(builder.mul(group.index, steps), loop.index)
            prefetch_step(builder, operands, step, height, width)
            addresses = panel_rows(builder, operands, step, width)
            weights = [vectors.load(builder, address, INT32) for address in addresses]
            column = builder.gep(block, [loop.index])
            add_dots(builder, sums, column, operands.left_stride, weights, dots.int8)
        for row in range(height):
            scale = builder.bitcast(broadcast(block, row, _SCALE), FLOATS)
            for panel in range(width):
                own = builder.sitofp(builder.load(sums[row, panel]), FLOATS)
                total = vectors.multiply_add(builder, scale, own, builder.load(totals[row, panel]))
                builder.store(total, totals[row, panel])
    store_sums(builder, operands, totals)
