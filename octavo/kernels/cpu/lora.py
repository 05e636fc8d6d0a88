"""LoRA updates on float32, through the same register tile as every other product."""

import numpy as np
import torch
from torch import Tensor

from octavo.kernels.cpu.jit import Pointer, floats, helper, integers, kernel, prange
from octavo.kernels.cpu.tile import LANES, TILE_ROWS, multiply
from octavo.kernels.interface import LoraBank

_TOKENS_PER_TURN = 2 * TILE_ROWS

# What the kernel is told, in groups. Tensors are addresses.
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
    out, out_stride, x, x_stride, _, tokens = rows
    num_slots, inputs, max_rank, outputs = sizes
    ranks, slots = integers(bank[2]), integers(rows[4])
    shrunk, seen = np.empty((TILE_ROWS, max_rank), np.float32), np.zeros(num_slots, np.intp)
    first = 0
    while first < tokens:
        slot, count = np.intp(slots[first]), 1
        while count < min(TILE_ROWS, tokens - first) and slots[first + count] == slot:
            count += 1
        if slot >= 0 and ranks[slot] > 0:
            if (slot + seen[slot] // _TOKENS_PER_TURN) % threads == thread:
                rank = np.intp(ranks[slot])
                a = floats(bank[0]) + slot * inputs * max_rank, max_rank, np.intp(LANES)
                b = floats(bank[1]) + slot * max_rank * outputs
                left = floats(x) + first * x_stride, x_stride
                middle = floats(shrunk.ctypes.data), max_rank
                multiply(middle, left, a, (count, -(-rank // LANES), inputs), False)
                target = floats(out) + first * out_stride, out_stride
                _expand(target, middle, b, count, rank, outputs)
            seen[slot] += count
        first += count


@helper
def _expand(
    out: tuple[Pointer, int],
    left: tuple[Pointer, int],
    b: Pointer,
    rows: int,
    rank: int,
    width: int,
) -> None:
    multiply(out, left, (b, width, LANES), (rows, width // LANES, rank), True)
    for row in range(rows):
        for column in range(width - width % LANES, width):
            for k in range(rank):
                out[0][row * out[1] + column] += left[0][row * left[1] + k] * b[k * width + column]
