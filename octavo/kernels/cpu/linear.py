"""Matrix products over weights that are packed once into panels."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.kernels.cpu.jit import ELEMENTS, floats, helper, kernel, pointer, prange, take
from octavo.kernels.cpu.tile import CPU_FEATURES, LANES, TILE_ROWS, multiply

# A thread keeps this much of the weight in its L2 cache while all rows pass over it.
_GROUP_PANELS = 4
_GROUP_DEPTH = 1024

HAS_BFLOAT16 = any(f"+{name}" in CPU_FEATURES for name in ("amx-bf16", "avx512bf16", "bf16"))
_BFLOAT16_ROWS = 128


class PanelLinear:
    """Implements `Linear`. A 16-bit checkpoint stays 16-bit even for float32 arithmetic."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        if dtype != torch.float32 or weight.dtype not in ELEMENTS:
            weight = weight.to(dtype)
        self._dtype = dtype
        self._width, self._depth = weight.shape
        if padding := -self._width % LANES:
            weight = F.pad(weight, (0, 0, 0, padding))
        paired = weight.dtype == torch.bfloat16 and self._depth % 2 == 0
        self._per_word = 1 + paired
        # [panels, depth / per_word, LANES, per_word]
        blocks = weight.unflatten(0, (-1, LANES)).unflatten(2, (-1, self._per_word))
        self._panels = blocks.transpose(1, 2).contiguous()
        self._num_panels = len(self._panels)
        self._element = np.uint32(0) if paired else ELEMENTS[weight.dtype]
        self._bias = None if bias is None else bias.to(dtype).float()

    def __call__(self, x: Tensor) -> Tensor:
        if HAS_BFLOAT16 and self._dtype == torch.bfloat16 and len(x) >= _BFLOAT16_ROWS:
            return self._in_bfloat16(x)
        out = self.unrounded(x)
        return out if self._dtype == torch.float32 else out.to(self._dtype)

    def unrounded(self, x: Tensor) -> Tensor:
        rows, depth = x.shape
        assert depth == self._depth
        x = x.float()
        out = x.new_empty((rows, self._num_panels * LANES))
        _product(
            torch.get_num_threads(),
            out.data_ptr(),
            x.data_ptr(),
            x.stride(0),
            self._panels.data_ptr(),
            self._element,
            rows,
            self._num_panels,
            depth,
        )
        if self._width % LANES:
            out = out[:, : self._width]
        if self._bias is not None:
            out += self._bias
        return out

    def rows(self, ids: Tensor) -> Tensor:
        return self._panels[ids // LANES, :, ids % LANES].flatten(1).to(self._dtype)

    def _in_bfloat16(self, x: Tensor) -> Tensor:
        """By oneDNN. With this many rows, unpacking the weight costs little beside the product."""
        weight = self._panels.permute(1, 3, 0, 2).reshape(self._depth, -1)[:, : self._width]
        return x @ weight if self._bias is None else torch.addmm(self._bias.to(x.dtype), x, weight)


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
    first = 0
    while first < panels:
        share = (panels - take(taken, 0)) // (2 * threads)
        share = max(share - share % _GROUP_PANELS, _GROUP_PANELS if rows < TILE_ROWS else 1)
        first = take(taken, share)
        _partial_product(
            first,
            min(first + share, panels),
            out,
            x,
            x_stride,
            weight,
            element,
            rows,
            panels,
            depth,
        )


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
    for panel in range(first, last, _GROUP_PANELS):
        for k in range(0, depth, _GROUP_DEPTH):
            multiply(
                (floats(out) + panel * LANES, panels * LANES),
                (floats(x) + k, x_stride),
                (
                    pointer(weight, element) + (panel * depth + k) // per_word * LANES,
                    LANES,
                    depth // per_word * LANES,
                ),
                (rows, min(_GROUP_PANELS, last - panel), min(_GROUP_DEPTH, depth - k)),
                k > 0,
            )
