"""A quantized module's several tensors, seen as the one [out, in] weight that models declare."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from octavo.engine.loading.checkpoint import Shard
from octavo.engine.loading.views import bounded
from octavo.kernels.packing import Encoding, Packed, Packing

Plane = Callable[[slice, slice], Tensor]  # reads some rows and columns; both slices have bounds


class StoredPacking(NamedTuple):
    """Weights that agree in this can share a product."""

    encoding: Encoding
    group_size: int
    num_groups: int
    scale_dtype: torch.dtype
    has_zeros: bool
    order: bytes = b""  # a digest of `g_idx`, if the inputs are not in the order of their groups

    def groups_of(self, columns: slice) -> slice:
        """Those that the inputs belong to."""
        if self.order:
            return slice(0, self.num_groups)
        return slice(columns.start // self.group_size, math.ceil(columns.stop / self.group_size))

    def packing_of(self, columns: slice) -> Packing:
        groups = self.groups_of(columns)
        run = 1 if self.order else math.gcd(self.group_size, columns.start)
        num_groups = groups.stop - groups.start
        return Packing(self.encoding, num_groups, run, self.scale_dtype, self.has_zeros)


@dataclass(frozen=True, slots=True)
class QuantizedTensor:
    """Implements `StoredTensor`. Indexing it gives floats, for an embedding or a merged adapter."""

    shape: tuple[int, ...]
    packing: StoredPacking
    codes: Plane
    scales: Plane
    zeros: Plane | None
    g_idx: Tensor | None  # each input's group, if `packing.order`
    global_scale: float
    first_row: int = 0  # in the planes
    dtype: torch.dtype = torch.float32

    def __getitem__(self, shard: Shard) -> Tensor:
        return self.packed(shard).dequantize()

    def packed(self, shard: Shard) -> Packed:
        rows, columns = bounded(shard, self.shape)
        rows = slice(self.first_row + rows.start, self.first_row + rows.stop)
        groups = self.packing.groups_of(columns)
        if self.g_idx is None:
            g_idx = torch.arange(columns.start, columns.stop) // self.packing.group_size
        else:
            g_idx = self.g_idx[columns]
        return Packed(
            self.packing.encoding,
            self.codes(rows, columns),
            g_idx - groups.start,
            self.scales(rows, groups),
            None if self.zeros is None else self.zeros(rows, groups),
            torch.full((rows.stop - rows.start, 1), self.global_scale),
        )

    def narrowed(self, start: int, length: int) -> Self:
        """To some of its rows."""
        return replace(self, shape=(length, self.shape[1]), first_row=self.first_row + start)
