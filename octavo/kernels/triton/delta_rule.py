"""The gated delta rule. A program keeps some columns of one head's matrix in its registers.

Short spans, which decode or verify a draft, run token by token. Longer ones run in chunks, as
matrix products (Yang, Kautz and Hatamizadeh, "Gated Delta Networks", 2024).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.kernels.recurrence import Decay, RecurrentState, ScanLayout
from octavo.kernels.triton.attention import SHORT_SPAN
from octavo.kernels.triton.tiles import Tiles


def delta_rule(
    qkv: Tensor,
    gates: Tensor,
    decay: Decay,
    state: RecurrentState,
    layout: ScanLayout,
    tiles: Tiles,
    in_chunks: bool,
) -> Tensor:
    """Unless `in_chunks`, a state has the same bits however its tokens were cut into steps."""
    shape = state.shape
    out = gates.new_empty((len(qkv), shape.value_heads, shape.value_dim))
    in_chunks &= gates.dtype != torch.float32  # tensor cores would round it
    launches = [(tiles["scan decode"], False)]
    if in_chunks and layout.max_query_length > SHORT_SPAN:
        launches.append((tiles["scan prefill"], True))

    for tile, is_chunked in launches:
        grid = (len(layout.sources), shape.value_heads, triton.cdiv(shape.value_dim, tile.columns))
        _scan[grid](
            out,
            qkv,
            gates,
            *decay,
            state.matrices,
            layout.query_starts,
            layout.sources,
            layout.targets,
            qkv.stride(0),
            gates.stride(0),
            KEY_HEADS=shape.key_heads,
            KEY_DIM=shape.key_dim,
            VALUE_HEADS=shape.value_heads,
            VALUE_DIM=shape.value_dim,
            SHORT_SPAN=SHORT_SPAN if in_chunks else 2**30,
            CHUNK=tile.rows if is_chunked else 0,
            TILE_KEYS=max(16, triton.next_power_of_2(shape.key_dim)),
            TILE_VALUES=tile.columns,
            **tile.options,
        )
    return out


@triton.jit(do_not_specialize=["query_starts", "sources", "targets"])
def _scan(
    out,
    qkv,
    gates,
    rates,
    biases,
    matrices,
    query_starts,
    sources,
    targets,
    stride,
    gate_stride,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SHORT_SPAN: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_VALUES: tl.constexpr,
):
    """With a CHUNK, it takes the spans that are longer than SHORT_SPAN, and else the others."""
    span = tl.program_id(0)
    head = tl.program_id(1)
    token = tl.load(query_starts + span).to(tl.int64)
    end = tl.load(query_starts + span + 1)
    if (token == end) | ((end - token > SHORT_SPAN) != (CHUNK > 0)):
        return

    dims = tl.arange(0, TILE_KEYS)
    columns = tl.program_id(2) * TILE_VALUES + tl.arange(0, TILE_VALUES)
    is_dim = dims < KEY_DIM
    is_column = columns < VALUE_DIM
    queries = qkv + head * KEY_HEADS // VALUE_HEADS * KEY_DIM
    keys = queries + KEY_HEADS * KEY_DIM
    values = qkv + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM
    rate = tl.load(rates + head)
    bias = tl.load(biases + head)

    SLOT: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    cells = (head * KEY_DIM + dims[:, None]) * VALUE_DIM + columns[None, :]
    inside = is_dim[:, None] & is_column[None, :]
    source = tl.load(sources + span).to(tl.int64)
    is_read = inside & (dims[:, None] < tl.where(source > 0, KEY_DIM, 0))
    matrix = tl.load(matrices + source * SLOT + cells, mask=is_read, other=0.0)

    while token < end:
        first = token * stride
        own_gates = gates + token * gate_stride + head
        results = out + (token * VALUE_HEADS + head) * VALUE_DIM
        if CHUNK == 0:
            count = 1
            q = tl.load(queries + first + dims, mask=is_dim, other=0.0)
            k = tl.load(keys + first + dims, mask=is_dim, other=0.0)
            v = tl.load(values + first + columns, mask=is_column, other=0.0)
            log_kept, strength = _gates(own_gates, rate, bias, VALUE_HEADS)
            matrix *= tl.exp(log_kept)
            matrix += k[:, None] * (strength * (v - tl.sum(k[:, None] * matrix, axis=0)))[None, :]
            y = tl.sum(q[:, None] * matrix, axis=0)
            tl.store(results + columns, y.to(out.dtype.element_ty), mask=is_column)
        else:
            # A chunk ends early at a token whose state is to be stored.
            steps = tl.arange(0, CHUNK)
            count = tl.minimum(end - token, CHUNK).to(tl.int32)
            is_stored = tl.load(targets + token + steps, mask=steps < count, other=0) > 0
            count = tl.min(tl.where(is_stored, steps + 1, count))
            is_real = steps < count
            steps = tl.minimum(steps, count - 1)  # spare rows repeat the last, and change nothing
            rows = steps[:, None] * stride
            q = tl.load(queries + first + (rows + dims[None, :]), is_dim[None, :], other=0.0)
            k = tl.load(keys + first + (rows + dims[None, :]), is_dim[None, :], other=0.0)
            v = tl.load(values + first + (rows + columns[None, :]), is_column[None, :], other=0.0)
            log_kept, strength = _gates(own_gates + steps * gate_stride, rate, bias, VALUE_HEADS)
            log_kept = tl.where(is_real, log_kept, 0.0)
            strength = tl.where(is_real, strength, 0.0)
            y, matrix = _chunk(matrix, q, k, v, log_kept, strength, CHUNK, out.dtype.element_ty)
            places = steps[:, None] * (VALUE_HEADS * VALUE_DIM) + columns[None, :]
            is_result = is_real[:, None] & is_column[None, :]
            tl.store(results + places, y.to(out.dtype.element_ty), mask=is_result)

        token += count
        target = tl.load(targets + token - 1).to(tl.int64)
        if target > 0:
            tl.debug_barrier()  # it may be the source, which every warp must have read
            tl.store(matrices + target * SLOT + cells, matrix, mask=inside)


@triton.jit
def _gates(cells, rate, bias, VALUE_HEADS: tl.constexpr):
    """The log of the share of the matrix that is kept, and the strength of the update."""
    a = tl.load(cells + VALUE_HEADS).to(tl.float32) + bias
    small = tl.exp(-tl.abs(a))
    log1p = tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    softplus = tl.where(a < 0, 0.0, a) + log1p
    return -rate * softplus, tl.sigmoid(tl.load(cells).to(tl.float32))


@triton.jit
def _chunk(matrix, q, k, v, log_kept, strength, CHUNK: tl.constexpr, HALF: tl.constexpr):
    """The tokens' results, and the matrix after them. Large products take 16-bit factors."""
    # A value that is not finite would reach earlier tokens through a weight of 0. So tokens from
    # it on are left out, and get NaN afterwards.
    checksums = tl.sum(k, axis=1) + tl.sum(v, axis=1) + log_kept + strength
    is_sound = tl.cumsum(tl.where(tl.abs(checksums) < float("inf"), 0, 1), 0) == 0
    poison = tl.where(is_sound, 0.0, float("nan"))
    q = q.to(HALF)
    k = tl.where(is_sound[:, None], k, 0.0).to(HALF)
    v = tl.where(is_sound[:, None], v, 0.0)
    strength = tl.where(is_sound, strength, 0.0)
    log_kept = tl.where(is_sound, log_kept, 0.0)

    # decays[i, j] is the share of token j's update that is left at token i. Summing each entry by
    # itself keeps it exact after a large decay, unlike a difference of two running sums.
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    decays = tl.where(i >= j, tl.exp(tl.cumsum(tl.where(i > j, log_kept[:, None], 0.0), 0)), 0.0)
    kept = tl.exp(tl.cumsum(log_kept, 0))[:, None]

    scores = tl.dot(q, tl.trans(k)) * decays
    y = (kept + poison[:, None]) * tl.dot(q, matrix.to(HALF))

    # Each update corrects for those before it: (I + overlaps) @ updates = errors. The inverse is
    # built from ever larger diagonal blocks, which unlike its power series is stable.
    overlaps = tl.dot(k, tl.trans(k)) * decays * strength[:, None]
    errors = strength[:, None] * (v - kept * tl.dot(k, matrix.to(HALF)))
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & ((i ^ j) == 1), -overlaps, 0.0))
    size = 2
    while size < CHUNK:
        corners = tl.where((i > j) & ((i ^ j) >= size) & ((i ^ j) < 2 * size), overlaps, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners), inverse)
        size *= 2
    updates = tl.dot(inverse, errors)  # [tokens, columns]

    left = tl.sum(tl.where(i == CHUNK - 1, decays, 0.0), axis=0)[:, None]
    matrix *= tl.exp(tl.sum(log_kept + poison))
    return tl.dot(scores, updates, y), tl.dot(tl.trans(k), (left * updates).to(HALF), matrix)
