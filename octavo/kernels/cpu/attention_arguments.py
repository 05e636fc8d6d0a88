"""What attention's compiled code is given, and how it divides a thread's scratch memory."""

from typing import NamedTuple

import numpy as np

from octavo.kernels.cpu.jit import Pointer, address_of, cast, floats, helper, is_null
from octavo.kernels.cpu.kv_cache import Blocks
from octavo.kernels.cpu.runs import padded
from octavo.kernels.cpu.vectors import LANES


class Run(NamedTuple):
    """Of rows, keys or blocks. A `range` would cost compiled code a division for its length."""

    start: int
    stop: int


class Layout(NamedTuple):
    """A `PagedLayout`. The last three are null if nothing is shared."""

    num_spans: int
    query_starts: Pointer
    kv_lengths: Pointer
    tables: Pointer
    table_stride: int
    members: Pointer
    cohort_starts: Pointer
    shared_lengths: Pointer


class Scoring(NamedTuple):
    """An `AttentionSpec`."""

    scale: float
    soft_cap: float
    bias: Pointer
    reach: int
    causal: bool
    window: int
    sinks: Pointer


class Attention(NamedTuple):
    rows: int
    out: Pointer
    queries: Pointer
    token_stride: int
    group: int  # heads per KV head
    blocks: Blocks
    layout: Layout
    scoring: Scoring
    tile: int
    max_rows: int  # of a task
    chunk: int  # keys
    scratch: Pointer  # to the type in which the tile takes queries and weights
    scratch_size: int  # of one share, in float32


class Scratch(NamedTuple):
    """One thread's. All but the last two have an entry for each row of a task."""

    queries: Pointer
    scores: Pointer  # weights take their place
    sums: Pointer  # of weighted values
    totals: Pointer  # of weights, lane by lane
    peaks: Pointer
    tokens: Pointer
    positions: Pointer
    keys: Pointer  # a chunk's, side by side
    values: Pointer


def scratch_size(max_rows: int, chunk: int, head_dim: int) -> int:
    """What `scratch_of` divides."""
    width = padded.py_func(head_dim)
    stride = padded.py_func(chunk) + LANES
    return int(padded.py_func(max_rows) * (2 * width + stride + LANES + 3) + 2 * stride * width)


@helper
def scratch_of(boxed: Pointer, share: int) -> Scratch:
    args: Attention = boxed[0]
    rows = padded(args.max_rows)
    width = padded(args.blocks.head_dim)
    queries = floats(address_of(args.scratch)) + share * args.scratch_size
    scores = queries + rows * width
    sums = scores + rows * score_stride(args.chunk)
    totals = sums + rows * width
    peaks = totals + rows * LANES
    tokens = cast(peaks + rows, args.layout.tables)
    keys = peaks + 3 * rows
    values = keys + score_stride(args.chunk) * width
    gathered = (cast(keys, args.blocks.keys), cast(values, args.blocks.keys))
    own = (cast(queries, args.scratch), scores, sums, totals, peaks, tokens, tokens + rows)
    return Scratch(*own, *gathered)


@helper
def score_stride(chunk: int) -> int:
    """A block's last panel may reach past the chunk."""
    return padded(chunk) + LANES


@helper
def late_scale(scoring: Scoring) -> np.float32:
    """Plain scores and their peaks stay unscaled until the softmax, which saves a pass."""
    return np.float32(1 if scoring.soft_cap or not is_null(scoring.bias) else scoring.scale)
