"""Storage for weights. It is allocated once and written in place, as CUDA graphs hold addresses."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

_ROWS_PER_COPY = 4096


class Parameter(Protocol):
    """A weight in whatever layout its backend reads fastest."""

    @property
    def narrowed_to(self) -> torch.dtype | None:
        """The 16-bit type that it is held in, if that is narrower than the arithmetic.

        Writing values of any other type would round them more than the model's dtype asks for.
        """

    def write(self, at: slice, values: Tensor) -> None:
        """Overwrite a range of the first axis, from any device, float type and strides."""


@dataclass(frozen=True, slots=True)
class DenseParameter:
    """Implements `Parameter` as a plain tensor."""

    tensor: Tensor
    rounded_to: torch.dtype | None = None  # the model's dtype, if a kernel needs a wider tensor

    @property
    def narrowed_to(self) -> None:
        return None

    def write(self, at: slice, values: Tensor) -> None:
        target = self.tensor[at]
        values = values.expand_as(target)
        dtype = self.rounded_to or target.dtype
        # A GPU converts and transposes faster than its host. Pieces bound the memory that takes.
        for start in range(0, len(target), _ROWS_PER_COPY):
            rows = slice(start, start + _ROWS_PER_COPY)
            target[rows] = values[rows].to(target.device).to(dtype)
