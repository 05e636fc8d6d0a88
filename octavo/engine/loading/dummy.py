"""Random weights, so that a benchmark needs only a model's config."""

import zlib
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.engine.loading.checkpoint import Shard, StoredTensor
from octavo.engine.loading.table import WeightTable

_STANDARD_DEVIATION = 0.02


@dataclass(frozen=True, slots=True)
class RandomTensor:
    """Implements `StoredTensor`. It is seeded by its name, so all ranks slice the same values."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def __getitem__(self, shard: Shard) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(self.name.encode()))
        values = torch.randn(self.shape, generator=generator, device=self.device)
        values *= _STANDARD_DEVIATION
        is_norm = len(self.shape) == 1 and self.name.endswith("weight")
        if is_norm:
            values += 1
        return values[shard].to(self.dtype)


def dummy_weights(
    table: WeightTable, dtype: torch.dtype, device: torch.device
) -> dict[str, StoredTensor]:
    return {
        name: RandomTensor(name, weight.shape, dtype, device)
        for name, weight in table.weights.items()
    }
