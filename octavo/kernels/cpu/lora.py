"""LoRA updates in float32, through the same register tile as every other product."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.kernels.cpu.elements import converted, read, write
from octavo.kernels.cpu.jit import Pointer, helper, intp
from octavo.kernels.cpu.program import NO_FLOATS, Operation, Share
from octavo.kernels.cpu.runs import padded
from octavo.kernels.cpu.tile import multiply, tile_for
from octavo.kernels.cpu.tile_code import TILE_ROWS
from octavo.kernels.cpu.vectors import LANES
from octavo.kernels.interface import LoraBank

_TOKENS_PER_TURN = 2 * TILE_ROWS
_AHEAD = 256  # floats that are prefetched


class _Update(NamedTuple):
    rows: int
    out: Pointer
    out_stride: int
    x: Pointer
    x_stride: int
    slots: Pointer
    a: Pointer
    b: Pointer
    ranks: Pointer
    num_slots: int
    inputs: int
    max_rank: int
    outputs: int
    tile: int
    scratch: Pointer  # a tile of rows for each share: shrunk, and then expanded


def add_lora(out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor) -> None:
    outputs = out.shape[1]
    wide = converted(x, torch.float32)
    num_slots, inputs, max_rank = bank.a.shape
    scratch = NO_FLOATS.new_empty((torch.get_num_threads(), TILE_ROWS, max_rank + outputs))
    _add_lora(
        _Update(
            len(out),
            out,
            out.stride(0),
            wide,
            wide.stride(0),
            slots,
            bank.a,
            bank.b,
            bank.ranks,
            num_slots,
            inputs,
            max_rank,
            outputs,
            tile_for(torch.float32, torch.float32),
            scratch,
        )
    )


@Operation
def _add_lora(boxed: Pointer, share: Share) -> None:
    """An adapter's tokens stay with one thread for a while, so that only it loads the weights."""
    args: _Update = boxed[0]
    scratch = args.scratch + share.number * TILE_ROWS * (args.max_rank + args.outputs)
    tokens_seen = np.zeros(args.num_slots, np.intp)
    first = 0
    while first < args.rows:
        # A run of tokens with one adapter, at most a tile high.
        slot = intp(args.slots[first])
        count = 1
        while count < min(TILE_ROWS, args.rows - first) and args.slots[first + count] == slot:
            count += 1
        if slot >= 0 and args.ranks[slot] > 0:
            owner = (slot + tokens_seen[slot] // _TOKENS_PER_TURN) % share.total
            if owner == share.number:
                _update_run(args, slot, first, count, scratch)
            tokens_seen[slot] += count
        first += count


@helper
def _update_run(args: _Update, slot: int, first: int, count: int, scratch: Pointer) -> None:
    """out += x @ a @ b. `b` is not padded, so columns past its last whole panel are scalar."""
    rank = intp(args.ranks[slot])
    width = args.outputs
    stride = args.max_rank + width
    a = args.a + slot * args.inputs * args.max_rank
    b = args.b + slot * args.max_rank * width
    source = (args.x + first * args.x_stride, args.x_stride)
    shrunk = (scratch, stride)
    expanded = (scratch + args.max_rank, stride)
    down = (a, args.max_rank, LANES, a + _AHEAD)
    up = (b, width, LANES, b + _AHEAD)
    multiply(args.tile, shrunk, source, down, (count, padded(rank) // LANES, args.inputs), False)
    multiply(args.tile, expanded, shrunk, up, (count, width // LANES, rank), False)
    for row in range(count):
        own = scratch + row * stride
        update = own + args.max_rank
        for column in range(width - width % LANES, width):
            update[column] = 0
            for k in range(rank):
                update[column] += own[k] * b[k * width + column]
        out = args.out + (first + row) * args.out_stride
        for column in range(width):
            write(out, column, read(out, column) + update[column])
