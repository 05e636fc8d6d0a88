"""Linear layers over weights that are laid out in panels."""

import math

import torch
from torch import Tensor

from octavo.kernels.cpu import dots, int8_rows, onednn
from octavo.kernels.cpu.elements import converted
from octavo.kernels.cpu.embedding import look_up
from octavo.kernels.cpu.int8_rows import Int8Panels
from octavo.kernels.cpu.packed_tile import Quantized, quantized_arguments
from octavo.kernels.cpu.panels import Panels
from octavo.kernels.cpu.product import GROUP_DEPTH, SCRATCH_SIZE, Product, Tiled, product
from octavo.kernels.cpu.program import NO_FLOATS, NO_INDICES
from octavo.kernels.cpu.tile import left_dtype_for, tile_for
from octavo.kernels.cpu.vectors import LANES
from octavo.kernels.interface import LinearSpec
from octavo.kernels.packing import PackedParameter
from octavo.kernels.parameter import DenseParameter

Weight = Panels | Int8Panels | PackedParameter


class _PanelProduct:
    """A weight, and what the kernel needs to know of it. Each expert starts a new panel."""

    def __init__(self, spec: LinearSpec) -> None:
        self._spec = spec
        self.stride = math.ceil(spec.outputs / LANES) * LANES
        self.weight = _allocate_weight(spec, self.stride)
        self._bias = NO_FLOATS
        self.bias: DenseParameter | None = None
        if spec.has_bias:
            self._bias = NO_FLOATS.new_zeros(spec.num_experts * self.stride)
            end = len(self._bias) - self.stride + spec.outputs
            self.bias = DenseParameter(self._bias[:end], rounded_to=spec.dtype)
        self._described: Tiled | Quantized | None = None  # at the first call, since that compiles

    def _multiply(
        self,
        x: Tensor,
        dtype: torch.dtype,
        starts: Tensor = NO_INDICES,
        tokens: Tensor | None = None,
    ) -> Tensor:
        spec = self._spec
        weight = self.weight
        assert x.shape[1] == spec.inputs
        if isinstance(weight, Int8Panels):
            left = int8_rows.rounded(x, tokens)
            depth = weight.codes.columns
            scales = weight.scales
        else:
            left = converted(x, _left_dtype(weight, spec.dtype), tokens)
            depth = spec.inputs
            scales = NO_FLOATS
        self._described = self._described or _describe(weight, left.dtype)
        out = x.new_empty((len(left), self.stride), dtype=dtype)
        scratch = NO_FLOATS.new_empty((torch.get_num_threads(), SCRATCH_SIZE))
        rows = (len(left), out, left, left.stride(0), starts, scratch)
        size = (spec.num_experts, self.stride // LANES, depth)
        product(Product(*rows, *size, scales, self._bias, self._described))
        return out if self.stride == spec.outputs else out[:, : spec.outputs]


class PanelLinear(_PanelProduct):
    """Implements `Linear`."""

    def __init__(self, spec: LinearSpec, copies: onednn.CopyBudget | None) -> None:
        """Without `copies`, nothing goes to oneDNN."""
        super().__init__(spec)
        self._onednn: onednn.OneDnnProduct | None = None
        if copies is not None and spec.dtype == torch.bfloat16 and isinstance(self.weight, Panels):
            self._onednn = onednn.OneDnnProduct(self.weight, spec.outputs, self.bias, copies)

    def __call__(self, x: Tensor) -> Tensor:
        if self._onednn is not None and len(x) >= onednn.FEWEST_ROWS:
            return self._onednn(x)
        return self._multiply(x, self._spec.dtype)

    def unrounded(self, x: Tensor) -> Tensor:
        return self._multiply(x, torch.float32)

    def rows(self, ids: Tensor) -> Tensor:
        if isinstance(self.weight, PackedParameter):
            return self.weight.rows(ids).to(self._spec.dtype)
        return look_up(self.weight, ids, self._spec.inputs, self._spec.dtype)


class PanelGroupedLinear(_PanelProduct):
    """Implements `GroupedLinear`."""

    def __call__(self, x: Tensor, starts: Tensor, tokens: Tensor | None = None) -> Tensor:
        return self._multiply(x, x.dtype, starts, tokens)


def _allocate_weight(spec: LinearSpec, stride: int) -> Weight:
    def allocate(
        columns: int, dtype: torch.dtype, per_word: int = 1, narrow: bool = False
    ) -> Panels:
        panels = Panels(spec.num_experts * stride, columns, dtype, per_word, narrow)
        if stride > spec.outputs:  # no write reaches the padding in each expert's last panel
            panels.tensor.unflatten(0, (spec.num_experts, -1))[:, -1] = 0
        return panels

    if spec.packing is not None and spec.packing.may_round_inputs and dots.HAS_INT8_DOT:
        columns = math.ceil(spec.inputs / int8_rows.GROUP) * int8_rows.GROUP
        return Int8Panels(allocate(columns, torch.uint8, int8_rows.PER_WORD))
    if spec.packing is not None:
        experts = spec.num_experts
        return PackedParameter(spec.packing, spec.inputs, experts, stride, allocate, allocate)
    # A 16-bit checkpoint stays 16-bit even for float32 arithmetic, which halves the memory traffic.
    is_16_bit = spec.stored_dtype in (torch.float16, torch.bfloat16)
    stays_narrow = is_16_bit and spec.dtype == torch.float32
    dtype = spec.stored_dtype if stays_narrow else spec.dtype
    is_paired = dtype == torch.bfloat16 and spec.inputs % 2 == 0
    return allocate(spec.inputs, dtype, 2 if is_paired else 1, stays_narrow)


def _left_dtype(weight: Panels | PackedParameter, dtype: torch.dtype) -> torch.dtype:
    if isinstance(weight, PackedParameter):
        return torch.float32
    return left_dtype_for(weight.words.dtype, dtype)


def _describe(weight: Weight, left_dtype: torch.dtype) -> Tiled | Quantized:
    if isinstance(weight, PackedParameter):
        return quantized_arguments(weight)
    panels = weight
    left_step = GROUP_DEPTH
    if isinstance(panels, Int8Panels):
        panels = panels.codes
        left_step = GROUP_DEPTH // int8_rows.GROUP * int8_rows.BLOCK_WORDS
    words = panels.words
    panel_stride, row_stride = words.stride()[:2]
    right_step = GROUP_DEPTH // panels.per_word * row_stride
    tile = tile_for(left_dtype, words.dtype)
    return Tiled(tile, words, panel_stride, row_stride, left_step, right_step)
