"""What a case is run with."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo.kernels.interface import CacheShape
from octavo.kernels.recurrence import StateShape

_ODD_STATE = StateShape(key_heads=1, key_dim=24, value_heads=2, value_dim=72, taps=4)


@dataclass(frozen=True)
class Setup:
    heads: int
    shape: CacheShape
    dtype: torch.dtype
    device: torch.device
    state: StateShape = _ODD_STATE


class Inputs:
    """Seeded tensors, the same for each backend."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *size: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(size, generator=self._generator)
        return values.to(self.setup.device, dtype or self.setup.dtype)

    def bytes(self, levels: int, *size: int) -> Tensor:
        values = torch.randint(levels, size, generator=self._generator, dtype=torch.uint8)
        return values.to(self.setup.device)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator).to(self.setup.device, torch.int32)

    def tensor(self, values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.setup.device)
