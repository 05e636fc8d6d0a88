"""Parts of stored tensors. Like those, they read nothing until they are indexed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.engine.loading.checkpoint import ALL, Shard, StoredTensor


@dataclass(frozen=True, slots=True)
class Entry:
    """Implements `StoredTensor` for `whole[index]`."""

    whole: StoredTensor
    index: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.whole.shape[1:])

    @property
    def dtype(self) -> torch.dtype:
        return self.whole.dtype

    def __getitem__(self, shard: Shard) -> Tensor:
        return self.whole[slice(self.index, self.index + 1), *shard][0]


@dataclass(frozen=True, slots=True)
class RowRange:
    """Implements `StoredTensor` for `whole[start : start + length]`."""

    whole: StoredTensor
    start: int
    length: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length, *self.whole.shape[1:])

    @property
    def dtype(self) -> torch.dtype:
        return self.whole.dtype

    def __getitem__(self, shard: Shard) -> Tensor:
        rows, *others = bounded(shard, self.shape)
        return self.whole[slice(self.start + rows.start, self.start + rows.stop), *others]


@dataclass(frozen=True, slots=True)
class Transposed:
    """Implements `StoredTensor` for `matrix.T`."""

    matrix: StoredTensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(reversed(self.matrix.shape))

    @property
    def dtype(self) -> torch.dtype:
        return self.matrix.dtype

    def __getitem__(self, shard: Shard) -> Tensor:
        rows, columns = bounded(shard, self.shape)
        return self.matrix[columns, rows].T


def bounded(shard: Shard, shape: tuple[int, ...]) -> Shard:
    """With a slice for every axis, each with its start and its stop."""
    every_axis = shard + (ALL,) * (len(shape) - len(shard))
    ranges = (range(size)[part] for part, size in zip(every_axis, shape, strict=True))
    return tuple(slice(each.start, each.stop) for each in ranges)


def read_whole(stored: StoredTensor) -> Tensor:
    return stored[(ALL,) * len(stored.shape)]
