"""Matrix products in torch, over weights in [out, in] tensors."""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.kernels.interface import LinearSpec
from octavo.kernels.packing import PackedParameter
from octavo.kernels.parameter import DenseParameter


@dataclass(frozen=True, slots=True)
class TorchLinear:
    """Implements `Linear`."""

    weight: DenseParameter
    bias: DenseParameter | None

    def __call__(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.tensor
        return F.linear(x, self.weight.tensor, bias)

    def unrounded(self, x: Tensor) -> Tensor:
        weight = self.weight.tensor
        if x.is_cuda and x.dtype != torch.float32:
            product = torch.mm(x, weight.T, out_dtype=torch.float32)
        else:
            product = F.linear(x.float(), weight.float())
        if self.bias is not None:
            product += self.bias.tensor
        return product

    def rows(self, ids: Tensor) -> Tensor:
        return self.weight.rows(ids)


class UnpackingLinear:
    """Implements `Linear` for a packed weight, which it unpacks for each call."""

    def __init__(self, spec: LinearSpec) -> None:
        self._spec = spec
        self.weight = allocate_weight(spec)
        self.bias = allocate_bias(spec)

    def __call__(self, x: Tensor) -> Tensor:
        return self.unrounded(x).to(x.dtype)

    def unrounded(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.tensor.float()
        return F.linear(x.float(), _matrix_of(self.weight, self._spec, expert=0), bias)

    def rows(self, ids: Tensor) -> Tensor:
        return self.weight.rows(ids).to(self._spec.dtype)


class TorchGroupedLinear:
    """Implements `GroupedLinear`."""

    def __init__(self, spec: LinearSpec) -> None:
        self._spec = spec
        self.weight = allocate_weight(spec)
        self.bias = allocate_bias(spec)
        self.stride = spec.outputs

    def __call__(self, x: Tensor, starts: Tensor, tokens: Tensor | None = None) -> Tensor:
        out = x.new_empty((len(x if tokens is None else tokens), self._spec.outputs))
        for expert, (start, end) in enumerate(pairwise(starts.tolist())):
            if start < end:
                rows = x[start:end] if tokens is None else x[tokens[start:end]]
                product = F.linear(rows.float(), _matrix_of(self.weight, self._spec, expert))
                if self.bias is not None:
                    product += self.bias.tensor.view(-1, self.stride)[expert]
                out[start:end] = product
        return out


def allocate_weight(spec: LinearSpec) -> DenseParameter | PackedParameter:
    if spec.packing is None:
        return allocate_dense(spec)
    rows = spec.num_experts * spec.outputs

    def by_row(columns: int, dtype: torch.dtype) -> DenseParameter:
        return DenseParameter(torch.empty(rows, columns, dtype=dtype, device=spec.device))

    def by_column(columns: int, dtype: torch.dtype) -> DenseParameter:
        """A GPU reads one group's scales for many rows at once."""
        return DenseParameter(torch.empty(columns, rows, dtype=dtype, device=spec.device).T)

    return PackedParameter(
        spec.packing, spec.inputs, spec.num_experts, spec.outputs, by_row, by_column
    )


def allocate_dense(spec: LinearSpec) -> DenseParameter:
    rows = spec.num_experts * spec.outputs
    return DenseParameter(torch.empty(rows, spec.inputs, dtype=spec.dtype, device=spec.device))


def allocate_bias(spec: LinearSpec) -> DenseParameter | None:
    if not spec.has_bias:
        return None
    rows = spec.num_experts * spec.outputs
    return DenseParameter(torch.empty(rows, dtype=spec.dtype, device=spec.device))


def _matrix_of(weight: DenseParameter | PackedParameter, spec: LinearSpec, expert: int) -> Tensor:
    """[out, in] float32."""
    if isinstance(weight, PackedParameter):
        return weight.rows(torch.arange(spec.outputs, device=spec.device), expert)
    return weight.tensor.narrow(0, expert * spec.outputs, spec.outputs).float()
