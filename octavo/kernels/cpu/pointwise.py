"""Norm, rotary embedding and activation on float32, each in one pass over a token."""

import numpy as np
from torch import Tensor

from octavo.kernels.cpu.jit import (
    Pointer,
    exp,
    floats,
    helper,
    integers,
    kernel,
    normal_cdf,
    prange,
)
from octavo.kernels.cpu.tile import vector_sum

# The a and b of x * sigmoid(a*x + b*x^3). Exact GELU has another form, which an a of 0 selects.
_GATES = {
    "silu": (1.0, 0.0),
    "gelu_tanh": (1.5957691216057308, 0.07135481627260025),
    "gelu": (0.0, 0.0),
}


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> Tensor:
    out = residual.new_empty(residual.shape)
    _add_norm(
        (out.data_ptr(), x.data_ptr(), x.stride(0), residual.data_ptr()),
        (weight.data_ptr(), 0 if bias is None else bias.data_ptr()),
        eps,
        *x.shape,
    )
    return out


def rotate(x: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
    table = (cos_sin.data_ptr(), cos_sin.shape[1])
    _rotate(x.data_ptr(), x.stride(0), positions.data_ptr(), table, *x.shape)


def activate(x: Tensor, activation: str, gated: bool) -> Tensor:
    tokens, width = x.shape
    if gated:
        width //= 2
    out = x.new_empty((tokens, width))
    gate = _GATES[activation]
    _activate(out.data_ptr(), x.data_ptr(), x.stride(0), gate, gated, tokens, width)
    return out


@kernel
def _add_norm(
    tensors: tuple[int, int, int, int], affine: tuple[int, int], eps: float, tokens: int, width: int
) -> None:
    out, x, x_stride, residual = tensors
    for token in prange(tokens):
        _add_norm_token(np.intp(token), out, x, x_stride, residual, affine, eps, width)


@helper
def _add_norm_token(
    token: int,
    out: int,
    x: int,
    x_stride: int,
    residual: int,
    affine: tuple[int, int],
    eps: float,
    width: int,
) -> None:
    weight, bias = affine
    update = floats(x) + token * x_stride
    stream = floats(residual) + token * width
    result = floats(out) + token * width
    for i in range(width):
        stream[i] += update[i]
    # With a bias this is LayerNorm, and without one RMSNorm, which does not centre.
    mean = np.float32(vector_sum(stream, width) / width) if bias else np.float32(0)
    scale = _inverse_deviation(stream, mean, width, eps, result)
    for i in range(width):
        result[i] = (stream[i] - mean) * scale * floats(weight)[i]
    if bias:
        for i in range(width):
            result[i] += floats(bias)[i]


@helper
def _inverse_deviation(
    values: Pointer, mean: float, count: int, eps: float, scratch: Pointer
) -> np.float32:
    for i in range(count):
        scratch[i] = (values[i] - mean) * (values[i] - mean)
    variance = vector_sum(scratch, count) / count
    return np.float32(1 / np.sqrt(variance + eps))


@kernel
def _rotate(
    x: int,
    stride: int,
    positions: int,
    cos_sin: tuple[int, int],
    tokens: int,
    heads: int,
    head_dim: int,
) -> None:
    for token in prange(tokens):
        _rotate_token(np.intp(token), x, stride, positions, cos_sin, heads, head_dim)


@helper
def _rotate_token(
    token: int,
    x: int,
    stride: int,
    positions: int,
    cos_sin: tuple[int, int],
    heads: int,
    head_dim: int,
) -> None:
    table, width = cos_sin
    half = width // 2
    cos = floats(table) + integers(positions)[token] * width
    sin = cos + half
    for head in range(heads):
        first = floats(x) + token * stride + head * head_dim
        second = first + half
        for i in range(half):
            a = first[i]
            b = second[i]
            # Both come before either store, which could alias the table and force a reload.
            rotated_a = a * cos[i] - b * sin[i]
            rotated_b = b * cos[i] + a * sin[i]
            first[i] = rotated_a
            second[i] = rotated_b


@kernel
def _activate(
    out: int, x: int, stride: int, gate: tuple[float, float], gated: bool, tokens: int, width: int
) -> None:
    for token in prange(tokens):
        _activate_token(np.intp(token), out, x, stride, gate, gated, width)


@helper
def _activate_token(
    token: int, out: int, x: int, stride: int, gate: tuple[float, float], gated: bool, width: int
) -> None:
    linear = np.float32(gate[0])
    cubic = np.float32(gate[1])
    source = floats(x) + token * stride
    result = floats(out) + token * width
    if linear == 0:
        for i in range(width):
            result[i] = source[i] * normal_cdf(source[i])
    else:
        for i in range(width):
            value = source[i]
            result[i] = value / (np.float32(1) + exp(-value * (linear + cubic * value * value)))
    if gated:
        for i in range(width):
            result[i] *= source[width + i]
