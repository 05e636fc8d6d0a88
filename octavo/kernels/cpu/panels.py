"""A matrix cut into panels, the layout that `tile.multiply` reads."""

import torch
from torch import Tensor

from octavo.kernels.cpu import huge_pages
from octavo.kernels.cpu.vectors import LANES


class Panels:
    """Implements `Matrix`. A panel holds `LANES` rows, transposed."""

    def __init__(
        self, rows: int, columns: int, dtype: torch.dtype, per_word: int, is_narrowed: bool
    ) -> None:
        """Two bfloat16 or four int8 may share a 32-bit word, as dot products take them."""
        self.narrowed_to = dtype if is_narrowed else None
        self.columns = columns
        self.per_word = per_word
        self.num_writes = 0
        self.tensor = huge_pages.empty((rows // LANES, columns // per_word, LANES, per_word), dtype)
        # What the tile points to. It knows int8 by its bytes, and pairs of bfloat16 by their words.
        self.words = self.tensor.view(torch.uint32) if per_word == 2 else self.tensor

    @property
    def storage(self) -> list[Tensor]:
        return [self.tensor]

    def write(self, at: slice, values: Tensor) -> None:
        self.num_writes += 1
        start = at.start or 0
        stop = start + len(values)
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
        """[count] -> [count, columns]."""
        return self.tensor[ids // LANES, :, ids % LANES].flatten(1)

    def transposed(self) -> Tensor:
        """A copy, as [columns, rows]."""
        return self.tensor.permute(1, 3, 0, 2).reshape(-1, len(self.tensor) * LANES)
