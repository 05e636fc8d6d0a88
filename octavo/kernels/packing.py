"""The one form that every quantized weight takes, whichever format it was stored in.

    weight[n, k] = (decode(codes[n, k]) - zeros[n, g]) * scales[n, g] * row_scales[n]

where g is `groups[k]`. A table of groups serves GPTQ's activation order, and ranks whose inputs
start inside a group, with no special case.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.kernels.parameter import Matrix

# Integers are unsigned, and without `zeros` their zero is the middle. fp4 is e2m1, and fp8 e4m3.
Encoding = Literal["int4", "int8", "fp4", "fp8"]

BITS: dict[Encoding, int] = {"int4": 4, "int8": 8, "fp4": 4, "fp8": 8}
MIDDLES: dict[Encoding, int] = {"int4": 8, "int8": 128, "fp4": 0, "fp8": 0}
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
FP4_VALUES = [sign * magnitude for sign in (1, -1) for magnitude in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]

Allocate = Callable[[int, torch.dtype], Matrix]  # takes the number of columns


@dataclass(frozen=True, slots=True)
class Packing:
    """What a backend must know to allocate a packed weight, and to compile its product."""

    encoding: Encoding
    num_groups: int = 1
    run: int = 1  # inputs change their group only at multiples of this
    scale_dtype: torch.dtype = torch.float32  # or a 16-bit type, or FP8
    has_zeros: bool = False
    may_round_inputs: bool = False  # to int8 too, each row by itself; only with `quantize`'s int8


class Packed(NamedTuple):
    """Some rows of a quantized weight, on their way to or from a `PackedParameter`."""

    encoding: Encoding
    codes: Tensor  # [rows, inputs] uint8, one to a byte
    groups: Tensor  # [inputs]
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None  # [rows, groups] uint8
    row_scales: Tensor  # [rows, 1] float32

    def dequantize(self) -> Tensor:
        """[rows, inputs] float32."""
        zeros = MIDDLES[self.encoding] if self.zeros is None else self.zeros[:, self.groups]
        scales = self.scales.float() * self.row_scales
        return (_decode(self.codes, self.encoding) - zeros) * scales[:, self.groups]


class PackedParameter:
    """Implements `Parameter`. 4-bit codes lie two to a byte, the earlier input in the low bits."""

    narrowed_to = None

    def __init__(
        self,
        packing: Packing,
        inputs: int,
        num_experts: int,
        stride: int,
        allocate_codes: Allocate,
        allocate_scales: Allocate,
    ) -> None:
        """`stride` is the rows from one expert to the next. Each has its own table of groups."""
        self.packing = packing
        self._inputs = inputs
        self._stride = stride
        self._is_4_bit = BITS[packing.encoding] == 4
        num_bytes = math.ceil(inputs / 2) if self._is_4_bit else inputs
        self.codes = allocate_codes(num_bytes, torch.uint8)
        self.scales = allocate_scales(packing.num_groups, packing.scale_dtype)
        self.zeros = allocate_scales(packing.num_groups, torch.uint8) if packing.has_zeros else None
        self.row_scales = allocate_scales(1, torch.float32)
        self._device = self.codes.tensor.device
        even_inputs = inputs + inputs % 2
        self.groups = torch.zeros(num_experts, even_inputs, dtype=torch.int32, device=self._device)

    @property
    def storage(self) -> list[Tensor]:
        planes = (self.codes, self.scales, self.zeros, self.row_scales)
        return [self.groups, *(plane.tensor for plane in planes if plane is not None)]

    def write(self, at: slice, values: Packed) -> None:
        codes = values.codes.to(self._device)
        if self._is_4_bit:
            codes = F.pad(codes, (0, self._inputs % 2))
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
        self.codes.write(at, codes)
        self.scales.write(at, values.scales)
        self.row_scales.write(at, values.row_scales)
        if self.zeros is not None:
            assert values.zeros is not None
            self.zeros.write(at, values.zeros)
        expert = (at.start or 0) // self._stride
        self.groups[expert, : self._inputs] = values.groups.to(self._device)

    def rows(self, ids: Tensor, expert: int = 0) -> Tensor:
        """[count] -> [count, inputs] float32."""
        ids = ids + expert * self._stride
        codes = self.codes.rows(ids)
        if self._is_4_bit:
            codes = split_nibbles(codes)
        packed = Packed(
            self.packing.encoding,
            codes[:, : self._inputs],
            self.groups[expert, : self._inputs],
            self.scales.rows(ids),
            None if self.zeros is None else self.zeros.rows(ids),
            self.row_scales.rows(ids),
        )
        return packed.dequantize()


def split_nibbles(pairs: Tensor) -> Tensor:
    """[rows, count] uint8 -> [rows, 2 * count], the low half of each byte first."""
    return torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)


def to_fp8(x: Tensor) -> Tensor:
    """A finite value saturates. FP8 has no infinity, so an overflow in `x` becomes NaN."""
    return x.clamp(-FP8_MAX, FP8_MAX).add_(x, alpha=0).to(FP8)


def _decode(codes: Tensor, encoding: Encoding) -> Tensor:
    if encoding == "fp8":
        return codes.view(FP8).float()
    if encoding == "fp4":
        return torch.tensor(FP4_VALUES, device=codes.device)[codes.int()]
    return codes.float()
