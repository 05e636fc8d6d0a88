"""Norms and rotary embedding: one read and one write each, in float32 arithmetic."""

import triton
import triton.language as tl
from torch import Tensor

from octavo.kernels.interface import HeadNorm


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> Tensor:
    tokens, width = x.shape
    out = weight.new_empty((tokens, width))
    tile = triton.next_power_of_2(width)
    _add_norm[(tokens,)](
        out,
        x,
        residual,
        weight,
        bias,
        x.stride(0),
        eps,
        WIDTH=width,
        TILE=tile,
        num_warps=min(max(tile // 512, 1), 16),
    )
    return out


def norm_heads(x: Tensor, norm: HeadNorm) -> None:
    tokens, heads, head_dim = x.shape
    tile = triton.next_power_of_2(head_dim)
    _norm_head[(tokens, heads)](
        x, norm.weights, x.stride(0), norm.eps, WIDTH=head_dim, TILE=tile, num_warps=1
    )


def rotate(x: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
    tokens, heads, head_dim = x.shape
    half = cos_sin.shape[1] // 2
    _rotate[(tokens,)](
        x,
        positions,
        cos_sin,
        x.stride(0),
        HEADS=heads,
        HEAD_DIM=head_dim,
        HALF=half,
        TILE_HEADS=triton.next_power_of_2(heads),
        TILE_HALF=triton.next_power_of_2(half),
    )


@triton.jit
def _add_norm(
    out, x, residual, weight, bias, x_stride, eps, WIDTH: tl.constexpr, TILE: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    stream = tl.load(residual + token * WIDTH + columns, mask=inside, other=0.0)
    stream += tl.load(x + token * x_stride + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(residual + token * WIDTH + columns, stream, mask=inside)
    if bias is not None:
        stream = tl.where(inside, stream - tl.sum(stream) / WIDTH, 0.0)
    normed = stream * tl.rsqrt(tl.sum(stream * stream) / WIDTH + eps)
    normed *= tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32)
    if bias is not None:
        normed += tl.load(bias + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, normed.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _norm_head(x, weights, stride, eps, WIDTH: tl.constexpr, TILE: tl.constexpr):
    dims = tl.arange(0, TILE)
    columns = tl.program_id(1) * WIDTH + dims
    inside = dims < WIDTH
    cells = x + tl.program_id(0).to(tl.int64) * stride + columns
    head = tl.load(cells, mask=inside, other=0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(head * head) / WIDTH + eps)
    head *= inverse_rms * tl.load(weights + columns, mask=inside)
    tl.store(cells, head.to(x.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["positions"])
def _rotate(
    x,
    positions,
    cos_sin,
    stride,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_HALF: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, TILE_HEADS)[:, None]
    dims = tl.arange(0, TILE_HALF)[None, :]
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * (2 * HALF) + dims
    cos = tl.load(angles, mask=dims < HALF, other=0.0)
    sin = tl.load(angles + HALF, mask=dims < HALF, other=0.0)
    cells = x + token * stride + heads * HEAD_DIM + dims  # [heads, half]
    inside = (heads < HEADS) & (dims < HALF)
    first = tl.load(cells, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(cells + HALF, mask=inside, other=0.0).to(tl.float32)
    tl.debug_barrier()  # small tiles are replicated across warps, which must all read first
    tl.store(cells, (first * cos - second * sin).to(x.dtype.element_ty), mask=inside)
    tl.store(cells + HALF, (second * cos + first * sin).to(x.dtype.element_ty), mask=inside)
