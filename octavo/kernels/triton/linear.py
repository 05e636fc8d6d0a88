"""The products that cuBLAS cannot do: packed weights, experts, and batch invariance.

cuBLAS picks its algorithm by the number of rows, and with it the order of its sums.
"""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from octavo.kernels.interface import LinearSpec
from octavo.kernels.packing import MIDDLES, PackedParameter
from octavo.kernels.reference.linear import allocate_bias, allocate_weight
from octavo.kernels.triton.matmul_kernel import matmul
from octavo.kernels.triton.small_floats import as_bits
from octavo.kernels.triton.tiles import Tile

_BAND = 16  # row tiles that pass over the weight together, and stay in the L2 cache meanwhile
_DECODE_ROWS = 48  # up to this many for each expert, reading the weight is most of the work


class _TritonProduct:
    def __init__(self, spec: LinearSpec, decode_tile: Tile, prefill_tile: Tile) -> None:
        self._spec = spec
        self._decode_tile = decode_tile
        self._prefill_tile = prefill_tile
        self.weight = allocate_weight(spec)
        self.bias = allocate_bias(spec)

    def _launch(
        self, out: Tensor, x: Tensor, starts: Tensor | None = None, tokens: Tensor | None = None
    ) -> Tensor:
        spec = self._spec
        num_rows = len(out)
        is_decode = num_rows <= _DECODE_ROWS * spec.num_experts
        tile = self._decode_tile if is_decode else self._prefill_tile
        # Each expert with rows may leave its last tile all but empty.
        most_routed = min(spec.num_experts, num_rows)
        row_tiles = most_routed + (num_rows - most_routed) // tile.rows
        column_tiles = triton.cdiv(spec.outputs, tile.columns)
        grid = (min(row_tiles, _BAND), column_tiles, triton.cdiv(row_tiles, _BAND))
        matmul[grid](
            out,
            x,
            bias=None if self.bias is None else self.bias.tensor,
            starts=starts,
            tokens=tokens,
            num_rows=num_rows,
            x_stride=x.stride(0),
            INPUTS=spec.inputs,
            OUTPUTS=spec.outputs,
            EXPERTS=spec.num_experts,
            TILE_ROWS=tile.rows,
            TILE_COLUMNS=tile.columns,
            TILE_DEPTH=tile.depth,
            TILE_EXPERTS=triton.next_power_of_2(spec.num_experts),
            **self._weight_arguments(tile),
            **tile.options,
        )
        return out

    def _weight_arguments(self, tile: Tile) -> dict[str, Any]:
        weight = self.weight
        if not isinstance(weight, PackedParameter):
            unused = ("groups", "scales", "zeros", "row_scales", "ENCODING", "MIDDLE", "RUN")
            return {"weight": weight.tensor} | dict.fromkeys(unused)
        packing = weight.packing
        return {
            "weight": weight.codes.tensor,
            "groups": weight.groups if packing.num_groups > 1 else None,
            "scales": as_bits(weight.scales.tensor),
            "zeros": None if weight.zeros is None else weight.zeros.tensor,
            "row_scales": weight.row_scales.tensor,
            "ENCODING": packing.encoding,
            "MIDDLE": MIDDLES[packing.encoding],
            "RUN": math.gcd(packing.run, tile.depth),
        }


class TritonLinear(_TritonProduct):
    """Implements `Linear`."""

    def __call__(self, x: Tensor) -> Tensor:
        return self._launch(x.new_empty((len(x), self._spec.outputs)), x)

    def unrounded(self, x: Tensor) -> Tensor:
        return self._launch(x.new_empty((len(x), self._spec.outputs), dtype=torch.float32), x)

    def rows(self, ids: Tensor) -> Tensor:
        return self.weight.rows(ids).to(self._spec.dtype)


class TritonGroupedLinear(_TritonProduct):
    """Implements `GroupedLinear`."""

    @property
    def stride(self) -> int:
        return self._spec.outputs

    def __call__(self, x: Tensor, starts: Tensor, tokens: Tensor | None = None) -> Tensor:
        num_rows = len(x if tokens is None else tokens)
        return self._launch(x.new_empty((num_rows, self._spec.outputs)), x, starts, tokens)
