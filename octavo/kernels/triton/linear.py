"""A matrix product in which a row's result does not depend on the other rows.

cuBLAS picks its algorithm by the number of rows, and with it the order of its sums. Here the tile
is fixed, and one program adds up all of an output's inputs, first to last.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.kernels.reference import TorchLinear
from octavo.kernels.triton.tiles import Tile

_BAND = 16  # row tiles that pass over the weight together, and stay in the L2 cache meanwhile


@dataclass(frozen=True, slots=True)
class InvariantLinear(TorchLinear):
    tile: Tile

    def __call__(self, x: Tensor) -> Tensor:
        return self._multiply(x, x.dtype)

    def unrounded(self, x: Tensor) -> Tensor:
        return self._multiply(x, torch.float32)

    def _multiply(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        tile = self.tile
        outputs, inputs = self.weight.tensor.shape
        out = x.new_empty((len(x), outputs), dtype=dtype)
        row_tiles = triton.cdiv(len(x), tile.rows)
        column_tiles = triton.cdiv(outputs, tile.columns)
        grid = (min(row_tiles, _BAND), column_tiles, triton.cdiv(row_tiles, _BAND))
        _matmul[grid](
            x,
            self.weight.tensor,
            None if self.bias is None else self.bias.tensor,
            out,
            len(x),
            x.stride(0),
            INPUTS=inputs,
            OUTPUTS=outputs,
            TILE_ROWS=tile.rows,
            TILE_COLUMNS=tile.columns,
            TILE_DEPTH=tile.depth,
            **tile.options,
        )
        return out


@triton.jit(do_not_specialize=["num_rows"])
def _matmul(
    x,
    weight,
    bias,
    out,
    num_rows,
    x_stride,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
):
    """out = x @ weight.T + bias"""
    first_row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * TILE_ROWS
    if first_row >= num_rows:
        return
    rows = first_row.to(tl.int64) + tl.arange(0, TILE_ROWS)[:, None]
    columns = tl.program_id(1).to(tl.int64) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    is_row = rows < num_rows
    is_column = columns < OUTPUTS
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for start in range(0, INPUTS, TILE_DEPTH):
        k = start + tl.arange(0, TILE_DEPTH)
        inside = k < INPUTS
        left = tl.load(x + rows * x_stride + k[None, :], mask=is_row & inside[None, :], other=0.0)
        cells = weight + columns * INPUTS + k[:, None]
        right = tl.load(cells, mask=is_column & inside[:, None], other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + columns, mask=is_column, other=0.0).to(tl.float32)
    targets = out + rows * OUTPUTS + columns
    tl.store(targets, total.to(out.dtype.element_ty), mask=is_row & is_column)
