"""The matrix product over panels, for one weight or for experts, plain or quantized."""

import numpy as np

from octavo.kernels.cpu.jit import fetch_add, floats, helper, integers, kernel, pointer, prange
from octavo.kernels.cpu.tile import TILE_ROWS, multiply
from octavo.kernels.cpu.unpack import Quantization, is_quantized, unpack
from octavo.kernels.cpu.vectors import LANES

# A thread keeps this much of the weight in its L2 cache while all rows pass over it.
_GROUP_PANELS = 4
_GROUP_DEPTH = 1024
# For a few rows, unpacking is most of the work, so it stays within the L1 cache.
_SHALLOW_DEPTH = 64
_SHALLOW_ROWS = 2 * TILE_ROWS

# Tensors are addresses. Without experts, there is one that takes all rows, and `starts` is 0.
Rows = tuple[int, int, int, int, int]  # out, x, its stride, its rows, each expert's first row
Weight = tuple[int, int, int, int]  # panels or codes, experts, panels of each, depth


@kernel
def product(
    threads: int, rows: Rows, weight: Weight, element: np.generic, quantization: Quantization
) -> None:
    # Threads take panels as they go, so one that loses its core for a moment holds nobody up.
    taken = np.zeros(1, np.intp)
    for _ in prange(threads):
        _take_panels(taken, threads, rows, weight, element, quantization)


@helper
def _take_panels(
    taken: np.ndarray,
    threads: int,
    rows: Rows,
    weight: Weight,
    element: np.generic,
    quantization: Quantization,
) -> None:
    """Panels are counted through the experts that have rows. The others are never read."""
    _, _, _, num_rows, _ = rows
    _, num_experts, panels, _ = weight
    routed = np.empty(num_experts, np.intp)
    num_routed = 0
    for expert in range(num_experts):
        start, end = _rows_of(expert, rows)
        if start < end:
            routed[num_routed] = expert
            num_routed += 1
    scratch_size = _GROUP_PANELS * _GROUP_DEPTH * LANES if is_quantized(quantization) else 0
    scratch = np.empty(scratch_size, np.float32)

    total = num_routed * panels
    smallest_share = _GROUP_PANELS if num_rows < TILE_ROWS * num_routed else 1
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
            count = min(_GROUP_PANELS, last - first, panels - panel)
            group = (routed[index], panel, count)
            _multiply_group(group, scratch, rows, weight, element, quantization)
            first += count


@helper
def _rows_of(expert: int, rows: Rows) -> tuple[int, int]:
    _, _, _, num_rows, starts = rows
    if starts == 0:
        return 0, num_rows
    return integers(starts)[expert], integers(starts)[expert + 1]


@helper
def _multiply_group(
    group: tuple[int, int, int],
    scratch: np.ndarray,
    rows: Rows,
    weight: Weight,
    element: np.generic,
    quantization: Quantization,
) -> None:
    """A few adjacent panels of one expert, times its rows."""
    expert, panel, count = group
    out, x, x_stride, _, _ = rows
    values, _, panels, depth = weight
    start, end = _rows_of(expert, rows)
    first_panel = expert * panels + panel
    per_word = 2 if isinstance(element, np.uint32) else 1
    is_shallow = is_quantized(quantization) and end - start <= _SHALLOW_ROWS
    step = _SHALLOW_DEPTH if is_shallow else _GROUP_DEPTH
    for k in range(0, depth, step):
        group_depth = min(step, depth - k)
        if is_quantized(quantization):
            panel_stride = step * LANES
            for i in range(count):
                target = floats(scratch.ctypes.data) + i * panel_stride
                where = (expert, first_panel + i, k)
                unpack(target, values, quantization, where, group_depth, depth)
            right = pointer(scratch.ctypes.data, element)
        else:
            panel_stride = depth // per_word * LANES
            right = pointer(values, element) + (first_panel * depth + k) // per_word * LANES
        multiply(
            (floats(out) + (start * panels + panel) * LANES, panels * LANES),
            (floats(x) + start * x_stride + k, x_stride),
            (right, LANES, panel_stride),
            (end - start, count, group_depth),
            k > 0,
        )
