"""Linear layers over weights that are laid out in panels."""

import math

import torch
from torch import Tensor

from octavo.kernels.cpu.packed_tile import quantized_arguments
from octavo.kernels.cpu.panels import Panels
from octavo.kernels.cpu.product import product
from octavo.kernels.cpu.vectors import CPU_FEATURES, LANES
from octavo.kernels.interface import LinearSpec
from octavo.kernels.packing import PackedParameter
from octavo.kernels.parameter import DenseParameter

HAS_BFLOAT16 = any(f"+{name}" in CPU_FEATURES for name in ("amx-bf16", "avx512bf16", "bf16"))
_BFLOAT16_ROWS = 128  # from here on, oneDNN's bfloat16 instructions beat the float32 tile


class _PanelProduct:
    """A weight, and what the kernel needs to know of it. Each expert starts a new panel."""

    def __init__(self, spec: LinearSpec) -> None:
        self._spec = spec
        panels = math.ceil(spec.outputs / LANES)
        self.stride = panels * LANES
        self.weight = _allocate_weight(spec, self.stride)
        self._size = (spec.num_experts, panels, spec.inputs)
        self._plain = None
        self._quantized = None
        if isinstance(self.weight, PackedParameter):
            self._quantized = quantized_arguments(self.weight)
        else:
            self._plain = (self.weight.tensor.data_ptr(), self.weight.element)

    def _multiply(self, x: Tensor, starts: int = 0) -> Tensor:
        """In float32. `starts` is an address."""
        num_rows, depth = x.shape
        assert depth == self._spec.inputs
        x = x.float()
        out = x.new_empty((num_rows, self.stride))
        rows = (out.data_ptr(), x.data_ptr(), x.stride(0), num_rows, starts)
        product(torch.get_num_threads(), rows, self._size, self._plain, self._quantized)
        return out if self.stride == self._spec.outputs else out[:, : self._spec.outputs]


class PanelLinear(_PanelProduct):
    """Implements `Linear`."""

    def __init__(self, spec: LinearSpec, batch_invariant: bool) -> None:
        super().__init__(spec)
        self._may_use_onednn = HAS_BFLOAT16 and spec.dtype == torch.bfloat16 and not batch_invariant
        self.bias: DenseParameter | None = None
        if spec.has_bias:
            bias = torch.empty(spec.outputs, dtype=torch.float32)
            self.bias = DenseParameter(bias, rounded_to=spec.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        if self._may_use_onednn and len(x) >= _BFLOAT16_ROWS and isinstance(self.weight, Panels):
            return self._by_onednn(x, self.weight)
        out = self.unrounded(x)
        return out if self._spec.dtype == torch.float32 else out.to(self._spec.dtype)

    def unrounded(self, x: Tensor) -> Tensor:
        out = self._multiply(x)
        if self.bias is not None:
            out += self.bias.tensor
        return out

    def rows(self, ids: Tensor) -> Tensor:
        return self.weight.rows(ids).to(self._spec.dtype)

    def _by_onednn(self, x: Tensor, panels: Panels) -> Tensor:
        """With this many rows, a transposed copy costs little beside the product."""
        weight = panels.transposed()[:, : self._spec.outputs]
        if self.bias is None:
            return x @ weight
        return torch.addmm(self.bias.tensor.to(x.dtype), x, weight)


class PanelGroupedLinear(_PanelProduct):
    """Implements `GroupedLinear`."""

    def __call__(self, x: Tensor, starts: Tensor, tokens: Tensor | None = None) -> Tensor:
        if tokens is not None:
            x = x.index_select(0, tokens)
        return self._multiply(x, starts.data_ptr()).to(x.dtype)


def _allocate_weight(spec: LinearSpec, stride: int) -> Panels | PackedParameter:
    def allocate(columns: int, dtype: torch.dtype, **options: bool) -> Panels:
        panels = Panels(spec.num_experts * stride, columns, dtype, **options)
        if stride > spec.outputs:  # no write reaches the padding in each expert's last panel
            panels.tensor.unflatten(0, (spec.num_experts, -1))[:, -1] = 0
        return panels

    if spec.packing is not None:
        experts = spec.num_experts
        return PackedParameter(spec.packing, spec.inputs, experts, stride, allocate, allocate)
    # A 16-bit checkpoint stays 16-bit even for float32 arithmetic, which halves the memory traffic.
    is_16_bit = spec.stored_dtype in (torch.float16, torch.bfloat16)
    stays_narrow = is_16_bit and spec.dtype == torch.float32
    dtype = spec.stored_dtype if stays_narrow else spec.dtype
    paired = dtype == torch.bfloat16 and spec.inputs % 2 == 0
    return allocate(spec.inputs, dtype, is_narrowed=stays_narrow, paired=paired)
