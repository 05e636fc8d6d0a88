"""Activations and gates, in float32. They work in chunks, so that threads share even one token."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.kernels.cpu.elements import read, write
from octavo.kernels.cpu.exponentials import times_sigmoid
from octavo.kernels.cpu.jit import Pointer, exp, helper, normal_cdf
from octavo.kernels.cpu.program import NO_FLOATS, Operation, Share, rows_of
from octavo.kernels.cpu.vectors import LANES
from octavo.kernels.interface import Activation

_RELU, _SILU, _GELU, _GELU_TANH, _SIGMOID, _CLAMPED_SWIGLU = range(6)
_KINDS = {"relu": _RELU, "silu": _SILU, "gelu": _GELU, "gelu_tanh": _GELU_TANH, "sigmoid": _SIGMOID}
_CHUNK = 256


class _Activation(NamedTuple):
    rows: int
    out: Pointer
    x: Pointer
    x_stride: int
    up: Pointer  # what the activated `x` multiplies, if `gated`
    up_stride: int
    width: int
    scratch: Pointer
    kind: int
    gated: bool
    slope: float
    limit: float


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    if gated:
        gates, up = x.chunk(2, dim=1)
        return gate(up, gates, activation)
    return _run(x, x, _KINDS[activation], False)


def gate(x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
    return _run(gates, x, _KINDS[activation], True)


def clamped_swiglu(x: Tensor, slope: float, limit: float) -> Tensor:
    return _run(x[:, 0::2], x[:, 1::2], _CLAMPED_SWIGLU, True, float(slope), float(limit))


def _run(
    x: Tensor, up: Tensor, kind: int, gated: bool, slope: float = 0.0, limit: float = 0.0
) -> Tensor:
    rows, width = x.shape
    out = x.new_empty((rows, width))
    scratch = NO_FLOATS.new_empty((torch.get_num_threads(), _CHUNK))
    inputs = (x, x.stride(0), up, up.stride(0))
    _activate(_Activation(rows, out, *inputs, width, scratch, kind, gated, slope, limit))
    return out


@Operation
def _activate(boxed: Pointer, share: Share) -> None:
    args: _Activation = boxed[0]
    activated = args.scratch + share.number * _CHUNK
    chunks_per_token = (args.width + _CHUNK - 1) // _CHUNK
    for chunk in rows_of(share, args.rows * chunks_per_token):
        token, index = divmod(chunk, chunks_per_token)
        first = index * _CHUNK
        count = min(_CHUNK, args.width - first)
        x = args.x + token * args.x_stride
        up = args.up + token * args.up_stride
        if args.kind == _CLAMPED_SWIGLU:
            _swiglu(x + 2 * first, up + 2 * first, activated, count, args.slope, args.limit)
        else:
            _apply(args.kind, x + first, activated, count)
            for i in range(count if args.gated else 0):
                activated[i] *= read(up + first, i)

        result = args.out + token * args.width + first
        for i in range(count):
            write(result, i, activated[i])


@helper
def _apply(kind: int, source: Pointer, out: Pointer, count: int) -> None:
    f = np.float32
    if kind == _RELU:
        for i in range(count):
            out[i] = f(0) if read(source, i) < 0 else read(source, i)  # NaN stays
    elif kind == _GELU:
        for i in range(count):
            out[i] = read(source, i) * normal_cdf(read(source, i))
    elif kind == _SIGMOID:
        for i in range(count):
            out[i] = f(1) / (f(1) + exp(-read(source, i)))
    else:
        linear = f(1 if kind == _SILU else 1.5957691216057308)
        cubic = f(0 if kind == _SILU else 0.07135481627260025)
        for i in range(count):
            out[i] = read(source, i)
        for i in range(0, count, LANES):
            times_sigmoid(out + i, linear, cubic)


@helper
def _swiglu(
    gates: Pointer, ups: Pointer, out: Pointer, count: int, slope: float, limit: float
) -> None:
    """Both inputs are every other value. NaN stays."""
    f = np.float32
    for i in range(count):
        out[i] = np.minimum(read(gates, 2 * i), f(limit))
    for i in range(0, count, LANES):
        times_sigmoid(out + i, f(slope), f(0))
    for i in range(count):
        out[i] *= np.maximum(np.minimum(read(ups, 2 * i), f(limit)), f(-limit)) + f(1)
