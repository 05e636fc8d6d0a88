"""The short causal convolution in front of the delta rule."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.kernels.cpu.elements import read
from octavo.kernels.cpu.exponentials import times_sigmoid
from octavo.kernels.cpu.jit import Pointer, helper
from octavo.kernels.cpu.program import NO_FLOATS, Operation, Share, rows_of
from octavo.kernels.cpu.vectors import LANES
from octavo.kernels.recurrence import RecurrentState, ScanLayout

_CHUNK = 512  # channels


class _Convolution(NamedTuple):
    rows: int
    out: Pointer
    x: Pointer
    x_stride: int
    weights: Pointer
    histories: Pointer
    channels: int
    taps: int
    num_spans: int
    query_starts: Pointer
    sources: Pointer
    targets: Pointer
    scratch: Pointer


def convolve(x: Tensor, weights: Tensor, state: RecurrentState, layout: ScanLayout) -> Tensor:
    taps, channels = weights.shape
    out = weights.new_empty(x.shape)
    scratch = NO_FLOATS.new_empty((torch.get_num_threads(), taps + 1, _CHUNK))
    spans = (len(layout.sources), layout.query_starts, layout.sources, layout.targets)
    tensors = (out, x, x.stride(0), weights, state.histories)
    _convolve(_Convolution(len(x), *tensors, channels, taps, *spans, scratch))
    return out


@Operation
def _convolve(boxed: Pointer, share: Share) -> None:
    """Threads divide the channels before the spans, whose lengths differ."""
    args: _Convolution = boxed[0]
    scratch = args.scratch + share.number * (args.taps + 1) * _CHUNK
    num_chunks = (args.channels + _CHUNK - 1) // _CHUNK
    for task in rows_of(share, num_chunks * args.num_spans):
        chunk, span = divmod(task, args.num_spans)
        if args.query_starts[span] < args.query_starts[span + 1]:
            _convolve_span(boxed, span, chunk * _CHUNK, scratch)


@helper
def _convolve_span(boxed: Pointer, span: int, first: int, ring: Pointer) -> None:
    """`ring` has a row for each tap. A token's oldest input is in row `token % taps`."""
    args: _Convolution = boxed[0]
    taps = args.taps
    channels = args.channels
    count = min(_CHUNK, channels - first)
    total = ring + taps * _CHUNK
    start = args.query_starts[span]
    source = args.sources[span]
    for tap in range(taps - 1):
        row = ring + (start + tap) % taps * _CHUNK
        stored = args.histories + (source * (taps - 1) + tap) * channels + first
        for i in range(count):
            row[i] = stored[i] if source else 0

    for token in range(start, args.query_starts[span + 1]):
        newest = ring + (token + taps - 1) % taps * _CHUNK
        x = args.x + token * args.x_stride + first
        for i in range(count):
            newest[i] = read(x, i)
            total[i] = 0
        for tap in range(taps):
            row = ring + (token + tap) % taps * _CHUNK
            weights = args.weights + tap * channels + first
            for i in range(count):
                total[i] += weights[i] * row[i]
        for i in range(0, count, LANES):
            times_sigmoid(total + i, np.float32(1), np.float32(0))
        _copy(args.out + token * channels + first, total, count)

        target = args.targets[token]
        for tap in range(taps - 1 if target else 0):
            stored = args.histories + (target * (taps - 1) + tap) * channels + first
            _copy(stored, ring + (token + tap + 1) % taps * _CHUNK, count)


@helper
def _copy(target: Pointer, source: Pointer, count: int) -> None:
    for i in range(count):
        target[i] = source[i]
