"""The matrix product over panels, for one weight or for experts, plain or quantized."""

import numpy as np

from octavo.kernels.cpu.jit import (
    Pointer,
    fetch_add,
    floats,
    helper,
    integers,
    kernel,
    pointer,
    prange,
)
from octavo.kernels.cpu.packed_tile import PIECE_DEPTH, Quantized, multiply_packed
from octavo.kernels.cpu.tile import TILE_ROWS, multiply
from octavo.kernels.cpu.vectors import LANES

# A thread keeps this much of the weight in its L2 cache while all rows pass over it.
_GROUP_PANELS = 4
_GROUP_DEPTH = 1024

# Tensors are addresses. Without experts, there is one that takes all rows, and `starts` is 0.
Rows = tuple[int, int, int, int, int]  # out, x, its stride, its rows, each expert's first row
Size = tuple[int, int, int]  # experts, panels of each, depth
Plain = tuple[int, np.generic]  # the panels, and their element


@kernel
def product(
    threads: int, rows: Rows, size: Size, plain: Plain | None, quantized: Quantized | None
) -> None:
    """One of the two weights is None, and Numba compiles only the other's code."""
    # Threads take panels as they go, so one that loses its core for a moment holds nobody up.
    taken = np.zeros(1, np.intp)
    for _ in prange(threads):
        _take_panels(taken, threads, rows, size, plain, quantized)


@helper
def _take_panels(
    taken: np.ndarray,
    threads: int,
    rows: Rows,
    size: Size,
    plain: Plain | None,
    quantized: Quantized | None,
) -> None:
    """Panels are counted through the experts that have rows. The others are never read."""
    out, x, x_stride, num_rows, _ = rows
    num_experts, panels, depth = size
    routed = _routed_experts(num_experts, rows)
    if quantized is not None:
        scratch = np.empty(_GROUP_PANELS * PIECE_DEPTH * LANES, np.float32)

    total = len(routed) * panels
    smallest_share = _GROUP_PANELS if num_rows < TILE_ROWS * len(routed) else 1
    first = 0
    while first < total:
        # Shares shrink as the work runs out, so that the threads finish together.
        remaining = total - fetch_add(taken, 0)
        share = remaining // (2 * threads)
        share = max(share - share % _GROUP_PANELS, smallest_share)
        first = fetch_add(taken, share)
        last = min(first + share, total)
        while first < last:
            index, panel = divmod(first, panels)
            expert = routed[index]
            count = min(_GROUP_PANELS, last - first, panels - panel)
            start, end = _rows_of(expert, rows)
            target = (floats(out) + (start * panels + panel) * LANES, panels * LANES)
            left = (floats(x) + start * x_stride, x_stride)
            group = (end - start, count, depth)
            if plain is not None:
                _multiply_plain(target, left, plain, expert * panels + panel, group)
            if quantized is not None:
                right = (quantized, expert, expert * panels + panel)
                multiply_packed(target, left, right, group, np.intp(scratch.ctypes.data))
            first += count


@helper
def _routed_experts(num_experts: int, rows: Rows) -> np.ndarray:
    routed = np.empty(num_experts, np.intp)
    count = 0
    for expert in range(num_experts):
        start, end = _rows_of(expert, rows)
        if start < end:
            routed[count] = expert
            count += 1
    return routed[:count]


@helper
def _rows_of(expert: int, rows: Rows) -> tuple[int, int]:
    _, _, _, num_rows, starts = rows
    if starts == 0:
        return 0, num_rows
    return integers(starts)[expert], integers(starts)[expert + 1]


@helper
def _multiply_plain(
    out: tuple[Pointer, int],
    left: tuple[Pointer, int],
    plain: Plain,
    panel: int,
    size: tuple[int, int, int],
) -> None:
    left_start, left_stride = left
    weight, element = plain
    rows, panels, depth = size
    per_word = 2 if isinstance(element, np.uint32) else 1
    panel_stride = depth // per_word * LANES
    for k in range(0, depth, _GROUP_DEPTH):
        group = pointer(weight, element) + (panel * depth + k) // per_word * LANES
        multiply(
            out,
            (left_start + k, left_stride),
            (group, LANES, panel_stride),
            (rows, panels, min(_GROUP_DEPTH, depth - k)),
            k > 0,
        )
