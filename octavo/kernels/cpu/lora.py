"""LoRA updates on float32, through the same register tile as every other product."""

import numpy as np
import torch
from torch import Tensor

from octavo.kernels.cpu.jit import Pointer, floats, helper, integers, kernel, prange
from octavo.kernels.cpu.tile import TILE_ROWS, multiply
from octavo.kernels.cpu.vectors import LANES
from octavo.kernels.interface import LoraBank

_TOKENS_PER_TURN = 2 * TILE_ROWS

# The kernel's arguments, as plain tuples, which Numba dispatches fastest. Tensors are addresses.
Rows = tuple[int, int, int, int, int, int]  # out, its stride, x, its stride, slots, tokens
Bank = tuple[int, int, int]  # a, b, ranks
Sizes = tuple[int, int, int, int]  # slots, inputs, largest rank, outputs


def add_lora(out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor) -> None:
    tokens, outputs = out.shape
    _add_lora(
        torch.get_num_threads(),
        (out.data_ptr(), out.stride(0), x.data_ptr(), x.stride(0), slots.data_ptr(), tokens),
        (bank.a.data_ptr(), bank.b.data_ptr(), bank.ranks.data_ptr()),
        (*bank.a.shape, outputs),
    )


@kernel
def _add_lora(threads: int, rows: Rows, bank: Bank, sizes: Sizes) -> None:
    for thread in prange(threads):
        _update_share(np.intp(thread), threads, rows, bank, sizes)


@helper
def _update_share(thread: int, threads: int, rows: Rows, bank: Bank, sizes: Sizes) -> None:
    """An adapter's tokens stay with one thread for a while, so that only it loads the weights."""
    out, out_stride, x, x_stride, slots_address, tokens = rows
    all_a, all_b, ranks_address = bank
    num_slots, inputs, max_rank, outputs = sizes
    ranks = integers(ranks_address)
    slots = integers(slots_address)
    scratch = np.empty((TILE_ROWS, max_rank), np.float32)
    tokens_seen = np.zeros(num_slots, np.intp)

    first = 0
    while first < tokens:
        # A run of tokens with one adapter, at most a tile high.
        slot = np.intp(slots[first])
        count = 1
        while count < min(TILE_ROWS, tokens - first) and slots[first + count] == slot:
            count += 1
        if slot >= 0 and ranks[slot] > 0:
            owner = (slot + tokens_seen[slot] // _TOKENS_PER_TURN) % threads
            if owner == thread:
                rank = np.intp(ranks[slot])
                rank_panels = (rank + LANES - 1) // LANES
                a = (floats(all_a) + slot * inputs * max_rank, max_rank, np.intp(LANES))
                b = floats(all_b) + slot * max_rank * outputs
                source = (floats(x) + first * x_stride, x_stride)
                shrunk = (floats(scratch.ctypes.data), max_rank)
                target = (floats(out) + first * out_stride, out_stride)
                multiply(shrunk, source, a, (count, rank_panels, inputs), False)
                _expand(target, shrunk, b, count, rank, outputs)
            tokens_seen[slot] += count
        first += count


@helper
def _expand(
    out: tuple[Pointer, int],
    shrunk: tuple[Pointer, int],
    b: Pointer,
    rows: int,
    rank: int,
    width: int,
) -> None:
    """out += shrunk @ b. `out` is not padded, so columns past the last whole panel are scalar."""
    multiply(out, shrunk, (b, width, LANES), (rows, width // LANES, rank), True)
    out_start, out_stride = out
    shrunk_start, shrunk_stride = shrunk
    for row in range(rows):
        out_row = out_start + row * out_stride
        shrunk_row = shrunk_start + row * shrunk_stride
        for column in range(width - width % LANES, width):
            for k in range(rank):
                out_row[column] += shrunk_row[k] * b[k * width + column]
