"""Norms and rotary embedding, each in one pass over a token, in float32."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.kernels.cpu.elements import read, write
from octavo.kernels.cpu.jit import Pointer, helper, is_null
from octavo.kernels.cpu.program import NO_FLOATS, Operation, Share, rows_of
from octavo.kernels.cpu.runs import vector_sum
from octavo.kernels.interface import HeadNorm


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
