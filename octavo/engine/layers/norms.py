"""Normalisation, fused with the residual add."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.kernels.collectives import Group
from octavo.kernels.interface import Kernels


@dataclass(frozen=True, slots=True)
class AddNorm:
    """Adds the last sublayer's output to the residual stream, and normalises it for the next."""

    kernels: Kernels
    weight: Tensor
    bias: Tensor | None
    eps: float
    dtype: torch.dtype | None = None  # of the result, if not the weight's

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        normed = self.kernels.add_norm(x, residual, self.weight, self.bias, self.eps)
        return normed if self.dtype is None else normed.to(self.dtype)

    def alone(self, x: Tensor) -> Tensor:
        """The norm of `x` itself, in the weight's type."""
        zeros = x.new_zeros(x.shape, dtype=torch.float32)
        return self.kernels.add_norm(x, zeros, self.weight, self.bias, self.eps)


@dataclass(frozen=True, slots=True)
class WideNorm:
    """One norm over all heads, though the ranks divide them."""

    norm: AddNorm
    group: Group
    columns: slice  # this rank's
    copies: int  # of each head, on neighbouring ranks

    @property
    def width(self) -> int:
        return int(self.columns.stop - self.columns.start)

    def __call__(self, x: Tensor) -> None:
        """[tokens, width], in place."""
        whole = torch.cat(self.group.gather(x)[:: self.copies], dim=1)
        x.copy_(self.norm.alone(whole)[:, self.columns])
