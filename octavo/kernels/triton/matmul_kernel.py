"""The matrix product, for one weight or for experts, plain or packed.

One program adds up all of an output's inputs, first to last. So with a fixed tile, a row's result
does not depend on the other rows.
"""

import triton
import triton.language as tl

from octavo.kernels.triton.small_floats import from_fp4, from_fp8


@triton.jit(do_not_specialize=["num_rows"])
def matmul(
    out,
    x,
    weight,
    bias,
    starts,
    tokens,
    groups,
    scales,
    zeros,
    row_scales,
    num_rows,
    x_stride,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    ENCODING: tl.constexpr,
    MIDDLE: tl.constexpr,
    RUN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
):
    """out = x[tokens] @ weight.T + bias. What a product does not have is None.

    Without `groups`, a packed weight has one group, whose scale multiplies the sums instead.
    """
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    if starts is None:
        expert = 0
        first_row = tile * TILE_ROWS
        end_row = num_rows
    else:
        expert, first_row, end_row = _expert_of_tile(starts, tile, EXPERTS, TILE_ROWS, TILE_EXPERTS)
    if first_row >= end_row:
        return
    rows = first_row.to(tl.int64) + tl.arange(0, TILE_ROWS)
    is_row = rows < end_row
    sources = rows if tokens is None else tl.load(tokens + rows, mask=is_row, other=0).to(tl.int64)
    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    is_column = columns < OUTPUTS
    outputs = (expert * OUTPUTS + columns).to(tl.int64)  # the weight's rows
    if groups is not None:
        groups += expert * (INPUTS + INPUTS % 2)

    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for start in range(0, INPUTS, TILE_DEPTH):
        k = start + tl.arange(0, TILE_DEPTH)[None, :]
        inside = k < INPUTS
        left = tl.load(x + sources[:, None] * x_stride + k, is_row[:, None] & inside, other=0.0)
        if ENCODING is None:
            cells = weight + outputs[:, None] * INPUTS + k
            right = tl.load(cells, mask=is_column[:, None] & inside, other=0.0)
        else:
            right = _decode(weight, outputs, is_column, start, INPUTS, ENCODING, TILE_DEPTH)
            if groups is not None:
                # [columns, runs]. Both tables are stored group by group.
                firsts = start + tl.arange(0, TILE_DEPTH // RUN) * RUN
                own_groups = tl.load(groups + firsts, mask=firsts < INPUTS, other=0).to(tl.int64)
                places = outputs[:, None] + own_groups[None, :] * (EXPERTS * OUTPUTS)
                right = _scale_runs(right, scales, zeros, places, is_column[:, None], MIDDLE, RUN)
            elif zeros is not None:
                right -= tl.load(zeros + outputs, mask=is_column, other=0).to(tl.float16)[:, None]
            else:
                right -= MIDDLE
        total = tl.dot(left, tl.trans(right.to(left.dtype)), total, input_precision="ieee")

    if ENCODING is not None:
        factors = tl.load(row_scales + outputs, mask=is_column, other=0.0)
        if groups is None:
            factors *= _load_scales(scales + outputs, is_column)
        total *= factors[None, :]
    if bias is not None:
        total += tl.load(bias + outputs, mask=is_column, other=0.0).to(tl.float32)[None, :]
    targets = out + rows[:, None] * OUTPUTS + columns[None, :]
    tl.store(targets, total.to(out.dtype.element_ty), mask=is_row[:, None] & is_column[None, :])


@triton.jit
def _expert_of_tile(
    starts, tile, EXPERTS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_EXPERTS: tl.constexpr
):
    """Each expert's rows start a new tile. Also returns where the tile's rows start and end.

    The grid is for the worst case, and a spare tile gets no rows.
    """
    experts = tl.arange(0, TILE_EXPERTS)
    firsts = tl.load(starts + experts, mask=experts < EXPERTS, other=0)
    ends = tl.load(starts + experts + 1, mask=experts < EXPERTS, other=0)
    num_tiles = tl.cdiv(ends - firsts, TILE_ROWS)
    index = tile - (tl.cumsum(num_tiles, 0) - num_tiles)  # among the expert's own tiles
    is_own = (index >= 0) & (index < num_tiles)
    expert = tl.sum(tl.where(is_own, experts, 0))
    first_row = tl.sum(tl.where(is_own, firsts + index * TILE_ROWS, 0))
    return expert, first_row, tl.sum(tl.where(is_own, ends, 0))


@triton.jit
def _decode(
    weight,
    outputs,
    is_column,
    start,
    INPUTS: tl.constexpr,
    ENCODING: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
):
    """The values of [columns, depth] codes. float16 holds them all exactly."""
    PER_BYTE: tl.constexpr = 2 if ENCODING == "int4" or ENCODING == "fp4" else 1
    ROW_BYTES: tl.constexpr = (INPUTS + PER_BYTE - 1) // PER_BYTE
    places = start // PER_BYTE + tl.arange(0, TILE_DEPTH // PER_BYTE)[None, :]
    cells = weight + outputs[:, None] * ROW_BYTES + places
    codes = tl.load(cells, mask=is_column[:, None] & (places < ROW_BYTES), other=0)
    if PER_BYTE == 2:
        codes = tl.interleave(codes & 15, codes >> 4)
    if ENCODING == "fp8":
        values = from_fp8(codes)
    elif ENCODING == "fp4":
        values = from_fp4(codes)
    else:
        # Beside 1024, a float16 steps by 1. A conversion would be several times slower.
        values = (codes.to(tl.uint16) | 0x6400).to(tl.float16, bitcast=True) - 1024.0
    return values


@triton.jit
def _scale_runs(values, scales, zeros, places, mask, MIDDLE: tl.constexpr, RUN: tl.constexpr):
    """`RUN` adjacent inputs share a group, whose scale and zero are loaded once."""
    runs = tl.reshape(values, (places.shape[0], places.shape[1], RUN))
    if zeros is None:
        runs -= MIDDLE
    else:
        runs -= tl.load(zeros + places, mask=mask, other=0).to(tl.float16)[:, :, None]
    scaled = runs.to(tl.float32) * _load_scales(scales + places, mask)[:, :, None]
    return tl.reshape(scaled, values.shape)


@triton.jit
def _load_scales(cells, mask):
    scales = tl.load(cells, mask=mask, other=0)
    if scales.dtype == tl.uint8:
        scales = from_fp8(scales)
    return scales.to(tl.float32)
