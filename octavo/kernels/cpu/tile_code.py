"""LLVM code for the register tile: its shapes, and its loop over floats."""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from octavo.kernels.cpu import dots, vectors
from octavo.kernels.cpu.vectors import FLOATS, INT32, INT64, LANES

TILE_ROWS = 6

# How many LANES-wide sums a tile of several panels can keep in registers, beside its operands.
MAX_SUMS = 24 if vectors.HAS_AVX512 else 4

_PREFETCH_BYTES = 1024
_UNROLL = 4

Sums = dict[tuple[int, int], Any]  # a variable for each row and panel


class Operands(NamedTuple):
    """In registers. Strides count what their pointers point to."""

    out: Any
    out_stride: Any
    left: Any
    left_stride: Any
    right: Any
    right_stride: Any
    panel_stride: Any
    ahead: Any  # panels like these, to prefetch; `right` itself if that is in the cache
    turn: Any  # how many tiles of rows have passed over these panels
    depth: Any
    accumulate: Any


def largest_that_fits(
    builder: Any, rows: Any, panels: Any, emit: Callable[[int, int], None], max_sums: int = MAX_SUMS
) -> Any:
    """Emit every tile, and run the widest of `rows` and at most `panels`. Gives its width."""
    heights = range(TILE_ROWS, 0, -1)
    shapes = [(height, width) for height in heights for width in _tile_widths(height, max_sums)]
    done = builder.append_basic_block()
    with builder.goto_block(done):
        covered = builder.phi(INT64)
    for height, width in shapes:
        fits = builder.and_(
            builder.icmp_signed("==", rows, INT64(height)),
            builder.icmp_signed(">=", panels, INT64(width)),
        )
        with builder.if_then(fits):
            emit(height, width)
            covered.add_incoming(INT64(width), builder.block)
            builder.branch(done)
    builder.unreachable()
    builder.position_at_end(done)
    return covered


def _tile_widths(height: int, max_sums: int) -> tuple[int, ...]:
    """In panels: the widest tile whose sums fit in registers, then one for what is left over."""
    for width in (4, 2):
        if height * width <= max_sums:
            return width, 1
    return (1,)


def emit_float_tile(
    builder: Any, height: int, width: int, operands: Operands, elements: tuple[Any, Any]
) -> None:
    """Emit the loop over the depth for `height` rows and `width` panels, unrolled over both."""
    left_element, element = elements
    sums = begin_sums(builder, operands, height, width)
    per_word = 2 if element == types.uint32 else 1

    def emit_step(operands: Operands, step: Any) -> None:
        addresses = panel_rows(builder, operands, step, width)
        column = builder.gep(operands.left, [builder.mul(step, INT64(per_word))])
        if left_element == types.uint16:
            pairs = [vectors.load(builder, address, INT32) for address in addresses]
            add_dots(builder, sums, column, operands.left_stride, pairs, dots.bfloat16)
        elif per_word == 2:
            for half in range(2):
                weights = [vectors.load_paired_bfloat16(builder, each, half) for each in addresses]
                own_column = builder.gep(column, [INT64(half)])
                add_products(builder, sums, own_column, operands.left_stride, weights)
        else:
            weights = [vectors.load_floats(builder, address, element) for address in addresses]
            add_products(builder, sums, column, operands.left_stride, weights)

    steps = builder.udiv(builder.add(operands.depth, INT64(per_word - 1)), INT64(per_word))
    unrolled = INT64(0)
    if height == TILE_ROWS:
        # For a plain matrix in the cache, like attention's, the instruction count sets the pace.
        is_cached = builder.icmp_unsigned("==", operands.ahead, operands.right)
        is_plain = builder.icmp_signed("==", operands.panel_stride, INT64(LANES))
        whole = builder.and_(steps, INT64(-_UNROLL))
        unrolled = builder.select(builder.and_(is_cached, is_plain), whole, unrolled)
        adjacent = operands._replace(panel_stride=INT64(LANES))
        with cgutils.for_range_slice(builder, INT64(0), unrolled, INT64(_UNROLL)) as (first, _):
            for index in range(_UNROLL):
                emit_step(adjacent, builder.add(first, INT64(index)))
    with cgutils.for_range(builder, steps, start=unrolled) as loop:
        prefetch_step(builder, operands, loop.index, height, width)
        emit_step(operands, loop.index)
    store_sums(builder, operands, sums)


def begin_sums(builder: Any, operands: Operands, height: int, width: int) -> Sums:
    """At zero, or else at what `out` holds."""
    cells = product(range(height), range(width))
    sums = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}
    with builder.if_then(cgutils.is_not_null(builder, operands.accumulate)):
        for cell, variable in sums.items():
            target = output_vector(builder, operands[:2], *cell)
            builder.store(builder.load(target, align=4), variable)
    return sums


def store_sums(builder: Any, operands: Operands, sums: Sums) -> None:
    for cell, variable in sums.items():
        builder.store(builder.load(variable), output_vector(builder, operands[:2], *cell), align=4)


def panel_rows(builder: Any, operands: Operands, step: Any, width: int) -> list[Any]:
    """Where each panel has this step's values."""
    first = builder.gep(operands.right, [builder.mul(step, operands.right_stride)])
    return [offset(builder, first, panel, operands.panel_stride) for panel in range(width)]


def prefetch_step(builder: Any, operands: Operands, step: Any, height: int, width: int) -> None:
    ahead = operands.ahead
    if height == TILE_ROWS:
        # Memory would idle while many rows pass over the same panels. So their tiles take turns
        # to fetch one panel of `ahead`. They have no registers for more addresses.
        panel = builder.urem(operands.turn, INT64(width))
        own = builder.gep(ahead, [builder.mul(panel, operands.panel_stride)])
        [address] = panel_rows(builder, operands._replace(right=own), step, 1)
        vectors.prefetch(builder, address, to_first_level=False)
        start = builder.bitcast(operands.right, cgutils.voidptr_t)
        ahead = builder.bitcast(builder.gep(start, [INT64(_PREFETCH_BYTES)]), ahead.type)
    for address in panel_rows(builder, operands._replace(right=ahead), step, width):
        vectors.prefetch(builder, address)


def add_products(builder: Any, sums: Sums, column: Any, stride: Any, weights: list[Any]) -> None:
    """sums[row, panel] += column[row * stride] * weights[panel]"""
    for row in range(len(sums) // len(weights)):
        factor = vectors.broadcast(builder, builder.load(offset(builder, column, row, stride)))
        _add_row(builder, sums, row, factor, weights, vectors.multiply_add)


def add_dots(
    builder: Any, sums: Sums, column: Any, stride: Any, weights: list[Any], dot: dots.Dot
) -> None:
    """The same for 32-bit words, which each hold the values of several steps."""
    for row in range(len(sums) // len(weights)):
        address = builder.bitcast(offset(builder, column, row, stride), INT32.as_pointer())
        words = vectors.broadcast(builder, builder.load(address, align=1))
        _add_row(builder, sums, row, words, weights, dot)


def _add_row(
    builder: Any, sums: Sums, row: int, factor: Any, weights: list[Any], add: dots.Dot
) -> None:
    totals = []
    for panel, vector in enumerate(weights):
        totals.append(add(builder, vector, factor, builder.load(sums[row, panel])))
        builder.store(totals[-1], sums[row, panel])
    vectors.finish_now(builder, totals)


def output_vector(builder: Any, out: Any, row: int, panel: int) -> Any:
    start, stride = out
    out_row = offset(builder, start, row, stride)
    return builder.bitcast(offset(builder, out_row, panel, INT64(LANES)), FLOATS.as_pointer())


def offset(builder: Any, base: Any, index: int, stride: Any) -> Any:
    return builder.gep(base, [builder.mul(INT64(index), stride)])
