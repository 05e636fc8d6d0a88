"""Makes matrix products, and binds stored matrices to their rows: plain, packed or rounded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.engine.errors import ConfigError
from octavo.engine.layers.batch import Layer
from octavo.engine.layers.projection import side_by_side
from octavo.engine.loading.checkpoint import ALL
from octavo.engine.loading.formats.quantized import StoredPacking
from octavo.engine.loading.formats.rounding import quantize
from octavo.engine.loading.table import Binding, Transform, WeightTable
from octavo.kernels.interface import GroupedLinear, Kernels, Linear, LinearSpec
from octavo.kernels.packing import Encoding, Packed, Packing
from octavo.kernels.parameter import Parameter


class Part(NamedTuple):
    """A stored matrix, as [out, in], and what a product takes of it."""

    name: str
    outputs: int
    inputs: int
    rows: list[slice]
    columns: slice  # the same for all parts of a product

    @property
    def width(self) -> int:
        return sum(rows.stop - rows.start for rows in self.rows)


@dataclass(frozen=True)
class ProductBuilder:
    """A product has the rows of its parts, end to end."""

    table: WeightTable
    kernels: Kernels
    dtype: torch.dtype
    device: torch.device
    quantization: Encoding | None = None  # for the matrices that are stored plain
    transposed: bool = False  # they are stored as [in, out]

    def linear(self, parts: Sequence[Part], *, bias: bool = False, packed: bool = True) -> Linear:
        """Unless `packed`, quantized weights are held as floats."""
        self.declare(parts)
        stored = self._stored_packing(parts[0]) if packed else None
        linear = self.kernels.allocate_linear(replace(self._spec(parts, stored), has_bias=bias))
        self._bind(parts, stored, linear.weight, first_row=0, bias=linear.bias)
        return linear

    def fused(self, parts: Sequence[Part], *, bias: bool = False) -> Layer:
        """One product, or several if the parts are quantized in different ways."""
        self.declare(parts)
        runs = [list(run) for _, run in groupby(parts, key=self._stored_packing)]
        return side_by_side([self.linear(run, bias=bias) for run in runs])

    def grouped(self, experts: Sequence[Sequence[Part]], *, bias: bool = False) -> GroupedLinear:
        """Each expert may have its own activation order. In all else, they must be alike."""
        every_part = [part for parts in experts for part in parts]
        self.declare(every_part)
        spec = replace(
            self._spec(experts[0], self._stored_packing(every_part[0])),
            stored_dtype=self._stored_dtype(every_part),
            packing=self._common_packing(experts),
            num_experts=len(experts),
            has_bias=bias,
        )
        linear = self.kernels.allocate_grouped_linear(spec)
        for index, parts in enumerate(experts):
            stored = self._stored_packing(parts[0])
            self._bind(parts, stored, linear.weight, index * linear.stride, linear.bias)
        return linear

    def declare(self, parts: Sequence[Part], *, bias: bool = False) -> None:
        for part in parts:
            shape = (part.inputs, part.outputs) if self.transposed else (part.outputs, part.inputs)
            self.table.declare(f"{part.name}.weight", shape)
            if bias:
                self.table.declare(f"{part.name}.bias", (part.outputs,))

    def _stored_packing(self, part: Part) -> StoredPacking | None:
        headers = self.table.headers
        return headers[f"{part.name}.weight"].packing if headers else None

    def _packing(self, part: Part, stored: StoredPacking | None) -> Packing | None:
        if stored is not None:
            return stored.packing_of(part.columns)
        if self.quantization is None:
            return None
        return Packing(self.quantization, may_round_inputs=self.quantization == "int8")

    def _common_packing(self, experts: Sequence[Sequence[Part]]) -> Packing | None:
        """Runs may differ: GPTQ leaves an expert in plain order if few tokens calibrated it."""
        common = self._packing(experts[0][0], self._stored_packing(experts[0][0]))
        for parts in experts:
            stored = self._stored_packing(parts[0])
            own = self._packing(parts[0], stored)
            if own is not None and common is not None:
                common = replace(common, run=math.gcd(common.run, own.run))
                own = replace(own, run=common.run)
            for part in parts:
                if self._stored_packing(part) != stored or own != common:
                    raise ConfigError(
                        f"{part.name} is not quantized like the experts' matrices before it,"
                        " which share one product with it"
                    )
        return common

    def _stored_dtype(self, parts: Sequence[Part]) -> torch.dtype:
        if not self.table.headers:
            return self.dtype
        dtypes = {self.table.headers[f"{part.name}.weight"].dtype for part in parts}
        return dtypes.pop() if len(dtypes) == 1 else torch.float32

    def _spec(self, parts: Sequence[Part], stored: StoredPacking | None) -> LinearSpec:
        columns = parts[0].columns
        return LinearSpec(
            outputs=sum(part.width for part in parts),
            inputs=columns.stop - columns.start,
            has_bias=False,
            dtype=self.dtype,
            stored_dtype=self._stored_dtype(parts),
            device=self.device,
            packing=self._packing(parts[0], stored),
        )

    def _bind(
        self,
        parts: Sequence[Part],
        stored: StoredPacking | None,
        parameter: Parameter[Any],
        first_row: int,
        bias: Parameter[Tensor] | None = None,
    ) -> None:
        encoding = self.quantization if stored is None else None
        for part in parts:
            weight = self.table.weights[f"{part.name}.weight"]
            weight.packing = stored
            columns = ALL if encoding else part.columns
            # Not a method: through `table`, that would make a cycle and delay freeing the weights.
            transform: Transform = partial(_upright, self.transposed)
            if encoding:
                transform = partial(_rounded, transform, encoding, part.columns, self.device)
            for rows in part.rows:
                at = slice(first_row, first_row + rows.stop - rows.start)
                first_row = at.stop
                shard = (columns, rows) if self.transposed else (rows, columns)
                weight.bindings.append(Binding(parameter, at, shard, transform))
                if bias is not None:
                    name = f"{part.name}.bias"
                    stored_bias = self.table.declare(name, (part.outputs,))
                    stored_bias.bindings.append(Binding(bias, at, (rows,)))


def _upright(is_transposed: bool, stored: Tensor) -> Tensor:
    return stored.T if is_transposed else stored


def _rounded(
    upright: Transform, encoding: Encoding, columns: slice, device: torch.device, stored: Tensor
) -> Packed:
    return quantize(upright(stored), encoding, columns, device)
