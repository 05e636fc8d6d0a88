"""The matrix product over panels, for one weight or for experts, plain or quantized."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from octavo.kernels.cpu import vectors
from octavo.kernels.cpu.atomics import fetch_add
from octavo.kernels.cpu.jit import Pointer, helper, intp, is_null
from octavo.kernels.cpu.packed_tile import PIECE_DEPTH, Quantized, multiply_packed
from octavo.kernels.cpu.program import Operation, Share
from octavo.kernels.cpu.tile import multiply
from octavo.kernels.cpu.tile_code import TILE_ROWS
from octavo.kernels.cpu.vectors import FLOATS, LANES

# A thread keeps this much of the weight in its L2 cache, while a block of rows passes over it.
GROUP_DEPTH = 1024
_GROUP_PANELS = 4
_GROUP_WIDTH = _GROUP_PANELS * LANES
_BLOCK_ROWS = 22 * TILE_ROWS
_PREFETCH_STEPS = 16

_SUMS_SIZE = _BLOCK_ROWS * _GROUP_WIDTH
SCRATCH_SIZE = _SUMS_SIZE + PIECE_DEPTH * _GROUP_WIDTH  # for each share


class Tiled(NamedTuple):
    """Panels that `tile.multiply` reads as they are."""

    tile: int
    panels: Pointer
    panel_stride: int
    row_stride: int
    # How far `GROUP_DEPTH` inputs reach in a row, and in a panel.
    left_step: int
    right_step: int


class Product(NamedTuple):
    """out = x @ weight * scales + bias. Without `starts`, there is one expert for all rows."""

    rows: int
    out: Pointer
    x: Pointer
    x_stride: int
    starts: Pointer
    scratch: Pointer
    num_experts: int
    num_panels: int  # of each expert
    depth: int
    scales: Pointer
    bias: Pointer
    weight: Tiled | Quantized


@Operation
def product(boxed: Pointer, share: Share) -> None:
    """Panels are counted through the blocks of rows. An expert without rows is never read."""
    args: Product = boxed[0]
    sums = args.scratch + share.number * SCRATCH_SIZE
    blocks = _blocks(args.starts, args.num_experts, args.rows)
    total = len(blocks) * args.num_panels
    first, last = _draw(share, total)
    while first < last:
        index, panel = divmod(first, args.num_panels)
        expert, start, num_rows = blocks[index]
        num_panels = min(_GROUP_PANELS, last - first, args.num_panels - panel)
        panel += expert * args.num_panels
        first += num_panels
        if first == last:  # already, so that the next panels can be fetched meanwhile
            first, last = _draw(share, total)
        coming = panel
        if first < last:
            index, coming = divmod(first, args.num_panels)
            coming += blocks[index, 0] * args.num_panels
        left = (args.x + start * args.x_stride, args.x_stride)
        place = (expert, panel, coming)
        _multiply(args.weight, sums, left, place, (num_rows, num_panels, args.depth))
        _finish(boxed, sums, range(start, start + num_rows), panel, num_panels)


@helper
def _draw(share: Share, total: int) -> tuple[int, int]:
    """Threads take panels as they go, and ever fewer, so that they finish together."""
    remaining = total - fetch_add(share.counter, 0)
    count = remaining // (2 * share.total)
    count = max(count - count % _GROUP_PANELS, _GROUP_PANELS)
    first = fetch_add(share.counter, count)
    return first, min(first + count, total)


@helper
def _blocks(starts: Pointer, num_experts: int, num_rows: int) -> np.ndarray:
    """[blocks, 3]: each one's expert, first row and number of rows."""
    blocks = np.empty((num_experts + num_rows // _BLOCK_ROWS, 3), np.intp)
    count = 0
    for expert in range(num_experts):
        start = 0 if is_null(starts) else starts[expert]
        end = num_rows if is_null(starts) else starts[expert + 1]
        while start < end:
            # Evenly, and in whole tiles: a last block of a few rows would read the weight for them.
            num_left = (end - start + _BLOCK_ROWS - 1) // _BLOCK_ROWS
            num_tiles = (end - start + num_left * TILE_ROWS - 1) // (num_left * TILE_ROWS)
            blocks[count, 0] = expert
            blocks[count, 1] = start
            blocks[count, 2] = min(num_tiles * TILE_ROWS, end - start)
            start += blocks[count, 2]
            count += 1
    return blocks[:count]


def _multiply(weight: Any, sums: Pointer, left: Any, place: Any, size: Any) -> None:
    """`place` is the expert, and this call's and the next one's first panel among all experts'."""
    raise NotImplementedError("only compiled code calls it")


@overload(_multiply, strict=False)
def _multiply_by_type(weight: Any, *_: Any) -> Any:
    return _multiply_tiled if weight.instance_class is Tiled else _multiply_quantized


def _multiply_tiled(weight: Tiled, sums: Pointer, left: Any, place: Any, size: Any) -> None:
    x, x_stride = left
    _, panel, coming = place
    num_rows, num_panels, depth = size
    start = weight.panels + panel * weight.panel_stride
    for piece, done in enumerate(range(0, depth, GROUP_DEPTH)):
        right = start + piece * weight.right_step
        if num_rows < TILE_ROWS:  # each value is used at once, so memory never idles
            ahead = right + _PREFETCH_STEPS * weight.row_stride
        elif done + GROUP_DEPTH < depth:
            ahead = right + weight.right_step
        else:
            ahead = weight.panels + coming * weight.panel_stride
        multiply(
            weight.tile,
            (sums, _GROUP_WIDTH),
            (x + piece * weight.left_step, x_stride),
            (right, weight.row_stride, weight.panel_stride, ahead),
            (num_rows, num_panels, min(GROUP_DEPTH, depth - done)),
            piece > 0,
        )


def _multiply_quantized(weight: Quantized, sums: Pointer, left: Any, place: Any, size: Any) -> None:
    expert, panel, _ = place
    out = (sums, intp(_GROUP_WIDTH))
    multiply_packed(out, left, (weight, expert, panel), size, sums + _SUMS_SIZE)


@helper
def _finish(boxed: Pointer, sums: Pointer, rows: range, panel: int, num_panels: int) -> None:
    """While the sums are in the cache. `panel` counts through all experts."""
    args: Product = boxed[0]
    first_column = panel % args.num_panels * LANES
    for row in rows:
        own = sums + (row - rows.start) * _GROUP_WIDTH
        out = args.out + row * args.num_panels * LANES + first_column
        for start in range(0, num_panels * LANES, LANES):
            _finish_vector(out + start, own + start, args.scales, args.bias, panel * LANES + start)


@intrinsic
def _finish_vector(_: Any, out: Any, sums: Any, scales: Any, bias: Any, column: Any) -> Any:
    def build(_: Any, builder: Any, __: Any, args: Any) -> None:
        result = cgutils.alloca_once_value(builder, vectors.load(builder, args[1], FLOATS.element))
        for table, apply in ((args[2], builder.fmul), (args[3], builder.fadd)):
            with builder.if_then(cgutils.is_not_null(builder, table)):
                own = vectors.load(builder, builder.gep(table, [args[4]]), FLOATS.element)
                builder.store(apply(builder.load(result), own), result)
        vectors.store(builder, vectors.narrowed(builder, builder.load(result), out.dtype), args[0])

    return types.void(out, sums, scales, bias, types.intp), build
