"""Matrix products over weights that are packed into panels."""

import numpy as np
import torch
from torch import Tensor

from octavo.kernels.cpu.jit import fetch_add, floats, helper, kernel, pointer, prange
from octavo.kernels.cpu.panels import Panels
from octavo.kernels.cpu.tile import CPU_FEATURES, LANES, TILE_ROWS, multiply
from octavo.kernels.interface import LinearSpec
from octavo.kernels.parameter import DenseParameter

# A thread keeps this much of the weight in its L2 cache while all rows pass over it.
_GROUP_PANELS = 4
_GROUP_DEPTH = 1024

HAS_BFLOAT16 = any(f"+{name}" in CPU_FEATURES for name in ("amx-bf16", "avx512bf16", "bf16"))
_BFLOAT16_ROWS = 128  # from here on, oneDNN's bfloat16 instructions beat the float32 tile


class PanelLinear:
    """Implements `Linear`."""

    def __init__(self, spec: LinearSpec, batch_invariant: bool) -> None:
        self._may_use_onednn = HAS_BFLOAT16 and spec.dtype == torch.bfloat16 and not batch_invariant
        self._dtype = spec.dtype
        self._outputs = spec.outputs
        self._inputs = spec.inputs
        self.weight = Panels(spec)
        self.bias: DenseParameter | None = None
        if spec.has_bias:
            bias = torch.empty(spec.outputs, dtype=torch.float32)
            self.bias = DenseParameter(bias, rounded_to=spec.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        if self._may_use_onednn and len(x) >= _BFLOAT16_ROWS:
            return self._by_onednn(x)
        out = self.unrounded(x)
        return out if self._dtype == torch.float32 else out.to(self._dtype)

    def unrounded(self, x: Tensor) -> Tensor:
        rows, depth = x.shape
        assert depth == self._inputs
        panels = self.weight
        x = x.float()
        out = x.new_empty((rows, panels.count * LANES))
        _product(
            torch.get_num_threads(),
            out.data_ptr(),
            x.data_ptr(),
            x.stride(0),
            panels.tensor.data_ptr(),
            panels.element,
            rows,
            panels.count,
            depth,
        )
        if self._outputs % LANES:
            out = out[:, : self._outputs]
        if self.bias is not None:
            out += self.bias.tensor
        return out

    def rows(self, ids: Tensor) -> Tensor:
        return self.weight.rows(ids).to(self._dtype)

    def _by_onednn(self, x: Tensor) -> Tensor:
        """With this many rows, unpacking costs little beside the product, so no copy is kept."""
        weight = self.weight.unpacked()
        if self.bias is None:
            return x @ weight
        return torch.addmm(self.bias.tensor.to(x.dtype), x, weight)


@kernel
def _product(
    threads: int,
    out: int,
    x: int,
    x_stride: int,
    weight: int,
    element: np.generic,
    rows: int,
    panels: int,
    depth: int,
) -> None:
    # Threads take panels as they go, so one that loses its core for a moment holds nobody up.
    taken = np.zeros(1, np.intp)
    for _ in prange(threads):
        _take_panels(taken, threads, out, x, x_stride, weight, element, rows, panels, depth)


@helper
def _take_panels(
    taken: np.ndarray,
    threads: int,
    out: int,
    x: int,
    x_stride: int,
    weight: int,
    element: np.generic,
    rows: int,
    panels: int,
    depth: int,
) -> None:
    smallest_share = _GROUP_PANELS if rows < TILE_ROWS else 1
    first = 0
    while first < panels:
        # Shares shrink as the work runs out, so that the threads finish together.
        remaining = panels - fetch_add(taken, 0)
        share = remaining // (2 * threads)
        share = max(share - share % _GROUP_PANELS, smallest_share)
        first = fetch_add(taken, share)
        last = min(first + share, panels)
        _partial_product(first, last, out, x, x_stride, weight, element, rows, panels, depth)


@helper
def _partial_product(
    first: int,
    last: int,
    out: int,
    x: int,
    x_stride: int,
    weight: int,
    element: np.generic,
    rows: int,
    panels: int,
    depth: int,
) -> None:
    per_word = 2 if isinstance(element, np.uint32) else 1
    panel_stride = depth // per_word * LANES
    for panel in range(first, last, _GROUP_PANELS):
        group_panels = min(_GROUP_PANELS, last - panel)
        for k in range(0, depth, _GROUP_DEPTH):
            group_depth = min(_GROUP_DEPTH, depth - k)
            group = pointer(weight, element) + (panel * depth + k) // per_word * LANES
            multiply(
                (floats(out) + panel * LANES, panels * LANES),
                (floats(x) + k, x_stride),
                (group, LANES, panel_stride),
                (rows, group_panels, group_depth),
                k > 0,
            )
