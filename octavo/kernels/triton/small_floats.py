"""FP8 and FP4 by their bits, since GPUs before Ada and Blackwell have no instructions for them.

A small float becomes a float16 with the same sign, exponent and mantissa bits, which leaves it too
small by the difference of their biases.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.kernels.packing import FP8


def as_bits(tensor: Tensor) -> Tensor:
    """An FP8 tensor as kernels take it. Any other stays as it is."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor


@triton.jit
def from_fp8(codes):
    """uint8 -> float16, exactly."""
    bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
    # Only NaN's seven ones carry into the exponent's top bit, which makes the float16 NaN too.
    bits |= (bits + 0x80) & 0x4000
    return bits.to(tl.float16, bitcast=True) * 256.0


@triton.jit
def from_fp4(codes):
    """uint8 below 16 -> float16, exactly."""
    wide = codes.to(tl.uint16)
    bits = (wide & 8) << 12 | (wide & 7) << 9
    return bits.to(tl.float16, bitcast=True) * 16384.0


@triton.jit
def to_fp8(x):
    """float32 -> uint8, as `packing.to_fp8` rounds: to nearest, and ties to even."""
    magnitude = tl.minimum(tl.abs(x), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    # Beside 2^14, a float32 steps by 2^-9, as FP8's subnormals do.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 15
    codes = tl.where(magnitude < 0.015625, subnormal, normal)
    codes = tl.where(tl.abs(x) < float("inf"), codes, 0x7F)
    return (codes | (x.to(tl.int32, bitcast=True) >> 24 & 0x80)).to(tl.uint8)
