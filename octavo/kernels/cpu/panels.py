"""A weight matrix packed into panels, the layout that `tile.multiply` reads."""

import numpy as np
import torch
from torch import Tensor

from octavo.kernels.cpu.jit import ELEMENTS
from octavo.kernels.cpu.tile import LANES
from octavo.kernels.interface import LinearSpec


class Panels:
    """Implements `Parameter`. A panel holds `LANES` rows of the [out, in] weight, transposed.

    A 16-bit checkpoint stays 16-bit even for float32 arithmetic, which halves the memory traffic.
    """

    def __init__(self, spec: LinearSpec) -> None:
        is_16_bit = spec.stored_dtype in (torch.float16, torch.bfloat16)
        stays_narrow = is_16_bit and spec.dtype == torch.float32
        self.narrowed_to = spec.stored_dtype if stays_narrow else None
        dtype = self.narrowed_to or spec.dtype

        # Two bfloat16 in one 32-bit word widen in one instruction each.
        paired = dtype == torch.bfloat16 and spec.inputs % 2 == 0
        per_word = 2 if paired else 1
        self.element = np.uint32(0) if paired else ELEMENTS[dtype]
        self.count = (spec.outputs + LANES - 1) // LANES
        self.tensor = torch.empty(self.count, spec.inputs // per_word, LANES, per_word, dtype=dtype)
        self.tensor[-1] = 0  # no write reaches the last panel's padding
        self._outputs = spec.outputs

    def write(self, at: slice, values: Tensor) -> None:
        start, stop, _ = at.indices(self._outputs)
        by_row = self.tensor.transpose(1, 2)  # [panels, LANES, words, per_word]
        values = values.to(self.tensor.device, self.tensor.dtype)
        # At most three copies: the rest of one panel, whole panels, and the start of another.
        row = start
        while row < stop:
            panel, lane = divmod(row, LANES)
            num_whole_panels = (stop - row) // LANES
            if lane == 0 and num_whole_panels > 0:
                num_rows = num_whole_panels * LANES
                target = by_row[panel : panel + num_whole_panels]
            else:
                num_rows = min(LANES - lane, stop - row)
                target = by_row[panel, lane : lane + num_rows]
            target.copy_(values.narrow(0, row - start, num_rows).view(target.shape))
            row += num_rows

    def rows(self, ids: Tensor) -> Tensor:
        """[count] -> [count, in]."""
        return self.tensor[ids // LANES, :, ids % LANES].flatten(1)

    def unpacked(self) -> Tensor:
        """A copy, as [in, out]."""
        padded = self.tensor.permute(1, 3, 0, 2).reshape(-1, self.count * LANES)
        return padded[:, : self._outputs]
