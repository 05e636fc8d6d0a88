"""The one inner loop of the CPU backend: a few rows times a few panels, held in registers.

A panel is `LANES` adjacent columns of the right-hand matrix. The loop is written in LLVM's portable
vectors, which become AVX2, AVX-512 or NEON. 16-bit panels are widened in registers, so they give
float32 results from half the memory traffic. Each output is summed in order of depth whatever the
tile's shape, which makes results independent of the batch, to the last bit.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from octavo.kernels.cpu import vectors
from octavo.kernels.cpu.jit import Pointer, helper
from octavo.kernels.cpu.vectors import FLOATS, INT32, INT64, LANES

TILE_ROWS = 6

# How many LANES-wide sums a tile of several panels can keep in registers, beside its operands.
_MAX_ACCUMULATORS = 24 if vectors.HAS_AVX512 else 4


@helper
def multiply(
    out: tuple[Pointer, int],
    left: tuple[Pointer, int],
    right: tuple[Pointer, int, int],
    size: tuple[int, int, int],
    accumulate: bool,
) -> None:
    """out[rows, panels * LANES] (+)= left[rows, depth] @ right[depth, panels * LANES].

    Each matrix is its start and its row stride; `right` also has the stride between its panels.
    """
    out_start, out_stride = out
    left_start, left_stride = left
    right_start, right_stride, panel_stride = right
    rows, panels, depth = size
    for row in range(0, rows, TILE_ROWS):
        panel = 0
        while panel < panels:
            panel += _largest_tile(
                (out_start + row * out_stride + panel * LANES, out_stride),
                (left_start + row * left_stride, left_stride),
                (right_start + panel * panel_stride, right_stride, panel_stride),
                (min(rows - row, TILE_ROWS), panels - panel, depth),
                accumulate,
            )


@helper
def vector_sum(values: Pointer, count: int) -> float:
    """A vectorised float32 sum, whose order is the same on every machine."""
    whole = count - count % LANES
    result: float = _sum_of_vectors(values, whole // LANES)
    for i in range(whole, count):
        result += values[i]
    return result


@intrinsic
def _sum_of_vectors(_: Any, values: Any, count: Any) -> Any:
    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.extract_element(vectors.total(builder, *args), INT32(0))

    return types.float32(values, types.intp), build


@intrinsic
def _largest_tile(_: Any, out: Any, left: Any, right: Any, size: Any, accumulate: Any) -> Any:
    """Run the widest tile that fits `size`, and return how many panels it covered."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        operands = [cgutils.unpack_tuple(builder, matrix) for matrix in args[:3]]
        rows, panels, depth = cgutils.unpack_tuple(builder, args[3])

        def emit(height: int, width: int) -> None:
            _emit_tile(builder, height, width, right[0].dtype, operands, depth, args[4])

        return largest_that_fits(builder, rows, panels, emit)

    return types.intp(out, left, right, size, types.boolean), build


def largest_that_fits(
    builder: Any, rows: Any, panels: Any, emit: Callable[[int, int], None]
) -> Any:
    """Emit every tile, and run the widest of `rows` and at most `panels`. Gives its width."""
    heights = range(TILE_ROWS, 0, -1)
    shapes = [(height, width) for height in heights for width in _tile_widths(height)]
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


def _tile_widths(height: int) -> tuple[int, ...]:
    """In panels: the widest tile whose sums fit in registers, then one for what is left over."""
    for width in (4, 2):
        if height * width <= _MAX_ACCUMULATORS:
            return width, 1
    return (1,)


def _emit_tile(
    builder: Any, height: int, width: int, element: Any, operands: Any, depth: Any, accumulate: Any
) -> None:
    """Emit the loop over `depth` for `height` rows and `width` panels, unrolled over both."""
    left, left_stride = operands[1]
    right, right_stride, panel_stride = operands[2]
    cells = list(product(range(height), range(width)))
    targets = {cell: output_vector(builder, operands[0], *cell) for cell in cells}
    sums = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}
    with builder.if_then(accumulate):
        for cell in cells:
            builder.store(builder.load(targets[cell], align=4), sums[cell])

    per_word = 2 if element == types.uint32 else 1
    with cgutils.for_range(builder, builder.udiv(depth, INT64(per_word))) as loop:
        right_row = builder.gep(right, [builder.mul(loop.index, right_stride)])
        addresses = [_offset(builder, right_row, panel, panel_stride) for panel in range(width)]
        for half in range(per_word):
            column = builder.add(builder.mul(loop.index, INT64(per_word)), INT64(half))
            weights = [_load_widened(builder, address, element, half) for address in addresses]
            add_products(builder, sums, builder.gep(left, [column]), left_stride, weights)

    for cell in cells:
        builder.store(builder.load(sums[cell]), targets[cell], align=4)


def add_products(
    builder: Any, sums: dict[tuple[int, int], Any], column: Any, stride: Any, weights: list[Any]
) -> None:
    """sums[row, panel] += column[row * stride] * weights[panel]"""
    for row in range(len(sums) // len(weights)):
        factor = vectors.broadcast(builder, builder.load(_offset(builder, column, row, stride)))
        for panel, vector in enumerate(weights):
            total = vectors.multiply_add(builder, factor, vector, builder.load(sums[row, panel]))
            builder.store(total, sums[row, panel])


def output_vector(builder: Any, out: Any, row: int, panel: int) -> Any:
    start, stride = out
    out_row = _offset(builder, start, row, stride)
    return builder.bitcast(_offset(builder, out_row, panel, INT64(LANES)), FLOATS.as_pointer())


def _offset(builder: Any, base: Any, index: int, stride: Any) -> Any:
    return builder.gep(base, [builder.mul(INT64(index), stride)])


def _load_widened(builder: Any, address: Any, element: Any, half: int) -> Any:
    """`LANES` values as float32. Of paired bfloat16, `half` picks the first or the second."""
    if half == 0:
        vectors.prefetch(builder, address)
    if element == types.uint32:
        return vectors.load_paired_bfloat16(builder, address, half)
    return vectors.load_floats(builder, address, element)
