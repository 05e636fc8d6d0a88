"""The gated delta rule, over panels of a head's matrix.

A matrix's columns are independent, so a panel of them stays in the first cache while all of a
span's tokens pass. That takes no more arithmetic than the chunked form, which pays only on tensor
cores, and a state then has the same bits however its tokens were cut into steps.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from octavo.kernels.cpu import huge_pages, vectors
from octavo.kernels.cpu.elements import read, write
from octavo.kernels.cpu.jit import Pointer, exp, helper
from octavo.kernels.cpu.program import NO_FLOATS, Operation, Share, rows_of
from octavo.kernels.cpu.vectors import FLOATS, HAS_AVX512, INT64, LANES
from octavo.kernels.recurrence import Decay, RecurrentState, ScanLayout, StateShape

_VECTORS = 4 if HAS_AVX512 else 2  # of a panel's row; twice as many fit in registers
_PANEL = _VECTORS * LANES


class _Scan(NamedTuple):
    rows: int
    out: Pointer
    qkv: Pointer
    qkv_stride: int
    gates: Pointer
    gate_stride: int
    decay: Any  # a `Decay` of pointers
    matrices: Pointer
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    panels_per_head: int
    num_spans: int
    query_starts: Pointer
    sources: Pointer
    targets: Pointer
    scratch: Pointer


def allocate_states(num_slots: int, shape: StateShape, device: torch.device) -> RecurrentState:
    panels = (shape.value_heads, math.ceil(shape.value_dim / _PANEL), shape.key_dim, _PANEL)
    histories = huge_pages.empty((num_slots, shape.taps - 1, shape.channels), torch.float32)
    return RecurrentState(histories, huge_pages.empty((num_slots, *panels), torch.float32), shape)


def delta_rule(
    qkv: Tensor, gates: Tensor, decay: Decay, state: RecurrentState, layout: ScanLayout
) -> Tensor:
    shape = state.shape
    out = gates.new_empty((len(qkv), shape.value_heads, shape.value_dim))
    scratch = NO_FLOATS.new_empty((torch.get_num_threads(), shape.key_dim + 1, _PANEL))
    inputs = (qkv, qkv.stride(0), gates, gates.stride(0), decay, state.matrices)
    heads = (shape.key_heads, shape.key_dim, shape.value_heads, shape.value_dim)
    spans = (len(layout.sources), layout.query_starts, layout.sources, layout.targets)
    _scan(_Scan(len(qkv), out, *inputs, *heads, state.matrices.shape[2], *spans, scratch))
    return out


@Operation
def _scan(boxed: Pointer, share: Share) -> None:
    """Threads divide the panels before the spans, whose lengths differ."""
    args: _Scan = boxed[0]
    scratch = args.scratch + share.number * (args.key_dim + 1) * _PANEL
    for task in rows_of(share, args.value_heads * args.panels_per_head * args.num_spans):
        panel, span = divmod(task, args.num_spans)
        if args.query_starts[span] < args.query_starts[span + 1]:
            following, next_span = divmod(task + 1, args.num_spans)
            ahead = _panel_in(boxed, args.sources[next_span], following)
            _scan_panel(boxed, span, panel, scratch, ahead)


@helper
def _panel_in(boxed: Pointer, slot: int, panel: int) -> Pointer:
    args: _Scan = boxed[0]
    index = slot * args.value_heads * args.panels_per_head + panel
    return args.matrices + index * args.key_dim * _PANEL


@helper
def _scan_panel(boxed: Pointer, span: int, panel: int, scratch: Pointer, ahead: Pointer) -> None:
    """A token writes the panel to its target, or else to `scratch`. So nothing is copied."""
    args: _Scan = boxed[0]
    key_dim = args.key_dim
    head, part = divmod(panel, args.panels_per_head)
    count = min(_PANEL, args.value_dim - part * _PANEL)
    column = head * args.value_dim + part * _PANEL
    key_width = args.key_heads * key_dim
    queries = args.qkv + head * args.key_heads // args.value_heads * key_dim
    row = scratch + key_dim * _PANEL  # a token's values, and then its results

    before = _panel_in(boxed, args.sources[span], panel)
    if not args.sources[span]:
        before = scratch
        for i in range(key_dim * _PANEL):
            scratch[i] = 0

    end = args.query_starts[span + 1]
    for token in range(args.query_starts[span], end):
        values = args.qkv + token * args.qkv_stride + 2 * key_width + column
        for i in range(_PANEL):
            row[i] = values[i] if i < count else 0
        after = _panel_in(boxed, args.targets[token], panel) if args.targets[token] else scratch
        query = queries + token * args.qkv_stride
        panels = (after, before, ahead if token == end - 1 else after)
        _step(panels, (query, query + key_width, row), _gates(boxed, token, head), key_dim)
        before = after

        result = args.out + token * args.value_heads * args.value_dim + column
        for i in range(count):
            write(result, i, row[i])


@helper
def _gates(boxed: Pointer, token: int, head: int) -> tuple[np.float32, np.float32]:
    """The share of the matrix that is kept, and the strength of the update."""
    args: _Scan = boxed[0]
    f = np.float32
    gates = args.gates + token * args.gate_stride + head
    a = read(gates, args.value_heads) + args.decay.biases[head]
    softplus = np.maximum(a, f(0)) + np.log1p(exp(-abs(a)))
    return exp(-args.decay.rates[head] * softplus), f(1) / (f(1) + exp(-read(gates, 0)))


@intrinsic
def _step(_: Any, panels: Any, token: Any, gates: Any, key_dim: Any) -> Any:
    """One token on one panel, while the panel `ahead` is fetched. Results replace the values."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> None:
        after, before, ahead = cgutils.unpack_tuple(builder, args[0])
        query, key, row = cgutils.unpack_tuple(builder, args[1])
        scalars = cgutils.unpack_tuple(builder, args[2])
        kept, strength = (vectors.broadcast(builder, each) for each in scalars)

        def at(base: Any, index: Any, vector: int) -> Any:
            offset = builder.add(builder.mul(index, INT64(_PANEL)), INT64(vector * LANES))
            return builder.gep(base, [offset])

        def load(base: Any, index: Any, vector: int) -> Any:
            return vectors.load(builder, at(base, index, vector), FLOATS.element)

        def factor(base: Any, index: Any) -> Any:
            return vectors.broadcast(builder, builder.load(builder.gep(base, [index])))

        def add(total: Any, a: Any, b: Any) -> None:
            builder.store(vectors.multiply_add(builder, a, b, builder.load(total)), total)

        # k @ S
        sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(_VECTORS)]
        with cgutils.for_range(builder, args[3]) as loop:
            k = factor(key, loop.index)
            for vector, total in enumerate(sums):
                add(total, k, load(before, loop.index, vector))

        updates = []
        for vector, total in enumerate(sums):
            predicted = builder.fmul(kept, builder.load(total))
            error = builder.fsub(load(row, INT64(0), vector), predicted)
            updates.append(builder.fmul(strength, error))
            builder.store(FLOATS(None), total)

        # S = kept * S + outer(k, update), and q @ S
        with cgutils.for_range(builder, args[3]) as loop:
            k = factor(key, loop.index)
            q = factor(query, loop.index)
            for vector, total in enumerate(sums):
                decayed = builder.fmul(kept, load(before, loop.index, vector))
                updated = vectors.multiply_add(builder, k, updates[vector], decayed)
                vectors.store(builder, updated, at(after, loop.index, vector))
                vectors.prefetch(builder, at(ahead, loop.index, vector), to_first_level=False)
                add(total, q, updated)
        for vector, total in enumerate(sums):
            vectors.store(builder, builder.load(total), at(row, INT64(0), vector))

    return types.void(panels, token, gates, types.intp), build
