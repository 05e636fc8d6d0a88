"""Storage for weights. It is allocated once and written in place, as CUDA graphs hold addresses."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

_ROWS_PER_COPY = 4096

Values = TypeVar("Values", contravariant=True)


class Parameter(Protocol[Values]):
    """A weight in whatever layout its backend reads fastest. It takes tensors, or `Packed` rows."""

    @property
    def narrowed_to(self) -> torch.dtype | None:
        """The 16-bit type that it is held in, if that is narrower than the arithmetic.

        Writing values of any other type would round them more than the model's dtype asks for.
        """

    @property
    def storage(self) -> list[Tensor]:
        """Every tensor that a write may change."""

    def write(self, at: slice, values: Values) -> None:
        """Overwrite a range of the first axis, from any device, float type and strides."""


class Matrix(Parameter[Tensor], Protocol):
    """A parameter of [rows, columns] that can be read back."""

    @property
    def tensor(self) -> Tensor:
        """In the backend's layout."""

    def rows(self, ids: Tensor) -> Tensor:
        """[count] -> [count, columns]."""


@dataclass(frozen=True, slots=True)
class DenseParameter:
    """Implements `Parameter` and `Matrix` as a plain tensor."""

    tensor: Tensor
    rounded_to: torch.dtype | None = None  # the model's dtype, if a kernel needs a wider tensor

    @property
    def narrowed_to(self) -> None:
        return None

    @property
    def storage(self) -> list[Tensor]:
        return [self.tensor]

    def write(self, at: slice, values: Tensor) -> None:
        target = self.tensor[at]
        values = values.expand_as(target)
        dtype = self.rounded_to or target.dtype
        # A GPU converts and transposes faster than its host. Pieces bound the memory that takes.
        for start in range(0, len(target), _ROWS_PER_COPY):
            rows = slice(start, start + _ROWS_PER_COPY)
            target[rows] = values[rows].to(target.device).to(dtype)

    def rows(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.tensor)
