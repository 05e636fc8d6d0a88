"""The one inner loop of the CPU backend: a few rows times a few panels, held in registers.

A panel is `LANES` adjacent columns of the right-hand matrix. The loop is written in LLVM's portable
vectors, which become AVX2, AVX-512 or NEON. 16-bit panels are widened in registers, so they give
float32 results from half the memory traffic. With bfloat16 or int8 on both sides, it uses the CPU's
dot products. Each output is summed in order of depth whatever the tile's shape, which makes results
independent of the batch, to the last bit.
"""

from functools import cache, partial
from typing import Any

import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from octavo.kernels.cpu import dots
from octavo.kernels.cpu.int8_rows import MAX_INT8_SUMS, emit_int8_tile
from octavo.kernels.cpu.jit import (
    POINTERS,
    Pointer,
    Routine,
    box,
    call,
    helper,
    intp,
)
from octavo.kernels.cpu.tile_code import TILE_ROWS, Operands, emit_float_tile, largest_that_fits
from octavo.kernels.cpu.vectors import LANES

PAIRS = torch.uint32  # of bfloat16, as `Panels` holds them


def left_dtype_for(right: torch.dtype, dtype: torch.dtype) -> torch.dtype:
    """The type in which the tile takes rows of `dtype`, to multiply them by floats."""
    has_dot = dots.HAS_BFLOAT16_DOT and right == PAIRS and dtype == torch.bfloat16
    return torch.bfloat16 if has_dot else torch.float32


@cache
def tile_for(left: torch.dtype, right: torch.dtype) -> int:
    """The first argument of `multiply`, for pointers to these types."""
    out = types.Tuple([POINTERS[torch.float32], types.intp])
    rows = types.Tuple([POINTERS[left], types.intp])
    panels = types.Tuple([POINTERS[right], types.intp, types.intp, POINTERS[right]])
    operands = types.Tuple([out, rows, panels, types.UniTuple(types.intp, 4)])
    return _multiply.address(types.CPointer(operands))


@helper
def multiply(
    tile: int,
    out: tuple[Pointer, int],
    left: tuple[Pointer, int],
    right: tuple[Pointer, int, int, Pointer],
    size: tuple[int, int, int],
    accumulate: bool,
) -> None:
    """out[rows, panels * LANES] (+)= left[rows, depth] @ right[depth, panels * LANES].

    Each matrix is its start and its row stride. `right` also has the stride between its panels,
    and the start of a matrix like it, which is prefetched meanwhile unless it is the same.
    """
    rows, panels, depth = size
    counts = (intp(rows), intp(panels), intp(depth), intp(accumulate))
    matrices = (
        (out[0], intp(out[1])),
        (left[0], intp(left[1])),
        (right[0], intp(right[1]), intp(right[2]), right[3]),
    )
    call(tile, (box((*matrices, counts)),))


@Routine
def _multiply(boxed: Pointer) -> None:
    (out, out_stride), (left, left_stride), panels, counts = boxed[0]
    right, right_stride, panel_stride, ahead = panels
    num_rows, num_panels, depth, accumulate = counts
    for row in range(0, num_rows, TILE_ROWS):
        panel = 0
        while panel < num_panels:
            operands = Operands(
                out + row * out_stride + panel * LANES,
                out_stride,
                left + row * left_stride,
                left_stride,
                right + panel * panel_stride,
                right_stride,
                panel_stride,
                ahead + panel * panel_stride,
                row // TILE_ROWS,
                depth,
                accumulate,
            )
            panel += _largest_tile(operands, min(num_rows - row, TILE_ROWS), num_panels - panel)


@intrinsic
def _largest_tile(_: Any, operands: Any, rows: Any, panels: Any) -> Any:
    """Run the widest tile that fits, and return how many panels it covered."""
    kinds = Operands(*operands)
    elements = (kinds.left.dtype, kinds.right.dtype)

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        values = Operands(*cgutils.unpack_tuple(builder, args[0]))
        if kinds.right.dtype == types.uint8:
            emit = partial(emit_int8_tile, builder, operands=values)
            return largest_that_fits(builder, args[1], args[2], emit, MAX_INT8_SUMS)
        emit = partial(emit_float_tile, builder, operands=values, elements=elements)
        return largest_that_fits(builder, args[1], args[2], emit)

    return types.intp(operands, types.intp, types.intp), build
