"""Activations and gates: one read and one write each, in float32 arithmetic."""

import triton
import triton.language as tl
from torch import Tensor

from octavo.kernels.interface import Activation

_TILE = 1024


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    if gated:
        gates, up = x.chunk(2, dim=1)
        return gate(up, gates, activation)
    return _launch(x, None, activation)


def gate(x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
    return _launch(gates, x, activation)


def clamped_swiglu(x: Tensor, slope: float, limit: float) -> Tensor:
    width = x.shape[1] // 2
    out = x.new_empty((len(x), width))
    grid = (len(x), triton.cdiv(width, _TILE))
    _clamped_swiglu[grid](out, x, x.stride(0), float(slope), float(limit), WIDTH=width, TILE=_TILE)
    return out


def _launch(x: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
    tokens, width = x.shape
    out = x.new_empty((tokens, width))
    up_stride = 0 if up is None else up.stride(0)
    _activate[(tokens, triton.cdiv(width, _TILE))](
        out, x, up, x.stride(0), up_stride, WIDTH=width, KIND=activation, TILE=_TILE
    )
    return out


@triton.jit
def _activate(
    out, x, up, stride, up_stride, WIDTH: tl.constexpr, KIND: tl.constexpr, TILE: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    value = tl.load(x + token * stride + columns, mask=inside, other=0.0).to(tl.float32)
    if KIND == "relu":
        value = tl.where(value < 0, 0.0, value)
    elif KIND == "sigmoid":
        value = tl.sigmoid(value)
    elif KIND == "silu":
        value *= tl.sigmoid(value)
    elif KIND == "gelu":
        value *= 0.5 + 0.5 * tl.erf(value * 0.7071067811865476)
    else:
        tl.static_assert(KIND == "gelu_tanh")
        value *= tl.sigmoid(1.5957691216057308 * (value + 0.044715 * value * value * value))
    if up is not None:
        value *= tl.load(up + token * up_stride + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, value.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _clamped_swiglu(out, x, stride, slope, limit, WIDTH: tl.constexpr, TILE: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    cells = x + token * stride + 2 * columns[:, None] + tl.arange(0, 2)[None, :]
    pairs = tl.load(cells, mask=inside[:, None], other=0.0).to(tl.float32)
    gates, up = tl.split(tl.where(pairs > limit, limit, pairs))  # NaN stays
    up = tl.where(up < -limit, -limit, up)
    value = (up + 1) * gates * tl.sigmoid(slope * gates)
    tl.store(out + token * WIDTH + columns, value.to(out.dtype.element_ty), mask=inside)
