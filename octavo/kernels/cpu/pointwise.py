"""Norms, rotary embedding and activations, each in one pass over a token, in float32."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.kernels.cpu.elements import read, write
from octavo.kernels.cpu.exponentials import times_sigmoid
from octavo.kernels.cpu.jit import Pointer, helper, is_null, normal_cdf
from octavo.kernels.cpu.program import NO_FLOATS, Operation, Share, rows_of
from octavo.kernels.cpu.runs import vector_sum
from octavo.kernels.cpu.vectors import LANES
from octavo.kernels.interface import Activation, HeadNorm

_RELU, _SILU, _GELU, _GELU_TANH = range(4)
_ACTIVATIONS = {"relu": _RELU, "silu": _SILU, "gelu": _GELU, "gelu_tanh": _GELU_TANH}
_CHUNK = 256


class _AddNorm(NamedTuple):
    rows: int
    out: Pointer
    x: Pointer
    x_stride: int
    residual: Pointer
    weight: Pointer
    bias: Pointer
    eps: float
    width: int
    scratch: Pointer


class _HeadNorm(NamedTuple):
    rows: int
    x: Pointer
    x_stride: int
    heads: int
    head_dim: int
    weights: Pointer
    eps: float
    scratch: Pointer


class _Rotation(NamedTuple):
    rows: int
    x: Pointer
    x_stride: int
    heads: int
    head_dim: int
    positions: Pointer
    cos_sin: Pointer
    width: int


class _Activation(NamedTuple):
    rows: int
    out: Pointer
    x: Pointer
    x_stride: int
    width: int
    kind: int
    gated: bool
    scratch: Pointer


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> Tensor:
    rows, width = x.shape
    out = weight.new_empty((rows, width))
    shift = NO_FLOATS if bias is None else bias
    scratch = _scratch(width)
    _add_norm(
        _AddNorm(rows, out, x, x.stride(0), residual, weight, shift, float(eps), width, scratch)
    )
    return out


def norm_heads(x: Tensor, norm: HeadNorm) -> None:
    rows, heads, head_dim = x.shape
    eps = float(norm.eps)
    scratch = _scratch(head_dim)
    _norm_heads(_HeadNorm(rows, x, x.stride(0), heads, head_dim, norm.weights, eps, scratch))


def rotate(x: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
    rows, heads, head_dim = x.shape
    _rotate(_Rotation(rows, x, x.stride(0), heads, head_dim, positions, cos_sin, cos_sin.shape[1]))


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    rows, width = x.shape
    if gated:
        width //= 2
    out = x.new_empty((rows, width))
    kind = _ACTIVATIONS[activation]
    _activate(_Activation(rows, out, x, x.stride(0), width, kind, gated, _scratch(_CHUNK)))
    return out


def _scratch(size: int) -> Tensor:
    """For each share."""
    return NO_FLOATS.new_empty((torch.get_num_threads(), size))


@Operation
def _add_norm(boxed: Pointer, share: Share) -> None:
    """With a bias this is LayerNorm, and without one RMSNorm, which does not centre."""
    args: _AddNorm = boxed[0]
    width = args.width
    scratch = args.scratch + share.number * width
    for token in rows_of(share, args.rows):
        update = args.x + token * args.x_stride
        stream = args.residual + token * width
        result = args.out + token * width
        for i in range(width):
            stream[i] += read(update, i)
        if is_null(args.bias):
            scale = _inverse_deviation(stream, np.float32(0), width, args.eps, scratch)
            for i in range(width):
                write(result, i, stream[i] * scale * read(args.weight, i))
        else:
            mean = np.float32(vector_sum(stream, width) / width)
            scale = _inverse_deviation(stream, mean, width, args.eps, scratch)
            for i in range(width):
                normed = (stream[i] - mean) * scale * read(args.weight, i)
                write(result, i, normed + read(args.bias, i))


@Operation
def _norm_heads(boxed: Pointer, share: Share) -> None:
    args: _HeadNorm = boxed[0]
    head_dim = args.head_dim
    scratch = args.scratch + share.number * head_dim
    for token in rows_of(share, args.rows):
        for head in range(args.heads):
            values = args.x + token * args.x_stride + head * head_dim
            weights = args.weights + head * head_dim
            scale = _inverse_deviation(values, np.float32(0), head_dim, args.eps, scratch)
            for i in range(head_dim):
                write(values, i, read(values, i) * scale * weights[i])


@helper
def _inverse_deviation(
    values: Pointer, mean: float, count: int, eps: float, scratch: Pointer
) -> np.float32:
    for i in range(count):
        deviation = read(values, i) - mean
        scratch[i] = deviation * deviation
    variance = vector_sum(scratch, count) / count
    return np.float32(1 / np.sqrt(variance + eps))


@Operation
def _rotate(boxed: Pointer, share: Share) -> None:
    args: _Rotation = boxed[0]
    half = args.width // 2
    for token in rows_of(share, args.rows):
        cos = args.cos_sin + args.positions[token] * args.width
        sin = cos + half
        for head in range(args.heads):
            first = args.x + token * args.x_stride + head * args.head_dim
            second = first + half
            for i in range(half):
                a = read(first, i)
                b = read(second, i)
                # Both come before either store, which could alias the table and force a reload.
                rotated_a = a * cos[i] - b * sin[i]
                rotated_b = b * cos[i] + a * sin[i]
                write(first, i, rotated_a)
                write(second, i, rotated_b)


@Operation
def _activate(boxed: Pointer, share: Share) -> None:
    """In chunks, so that the threads share even a single token."""
    args: _Activation = boxed[0]
    activated = args.scratch + share.number * _CHUNK
    chunks_per_token = (args.width + _CHUNK - 1) // _CHUNK
    for chunk in rows_of(share, args.rows * chunks_per_token):
        token, index = divmod(chunk, chunks_per_token)
        count = min(_CHUNK, args.width - index * _CHUNK)
        source = args.x + token * args.x_stride + index * _CHUNK
        result = args.out + token * args.width + index * _CHUNK
        _apply(args.kind, source, activated, count)
        if args.gated:
            for i in range(count):
                activated[i] *= read(source, args.width + i)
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
    else:
        linear = f(1 if kind == _SILU else 1.5957691216057308)
        cubic = f(0 if kind == _SILU else 0.07135481627260025)
        for i in range(count):
            out[i] = read(source, i)
        for i in range(0, count, LANES):
            times_sigmoid(out + i, linear, cubic)
