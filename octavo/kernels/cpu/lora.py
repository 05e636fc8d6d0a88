"""LoRA updates on float32, through the same register tile as every other product."""

import numpy as np
from torch import Tensor

from octavo.kernels.cpu.jit import Pointer, floats, helper, integers, kernel, prange
from octavo.kernels.cpu.tile import LANES, TILE_ROWS, multiply
from octavo.kernels.interface import LoraBank


def add_lora(out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor) -> None:
    (tokens, outputs), (_, inputs, max_rank) = out.shape, bank.a.shape
    shrunk = x.new_empty((tokens, max_rank))
    _add_lora(
        (out.data_ptr(), out.stride(0), x.data_ptr(), x.stride(0), shrunk.data_ptr()),
        (bank.a.data_ptr(), bank.b.data_ptr(), bank.ranks.data_ptr(), slots.data_ptr()),
        (inputs, max_rank, outputs),
        tokens,
    )


@kernel
def _add_lora(
    rows: tuple[int, int, int, int, int],
    bank: tuple[int, int, int, int],
    sizes: tuple[int, int, int],
    tokens: int,
) -> None:
    for tile in prange(-(-tokens // TILE_ROWS)):
        first = np.intp(tile) * TILE_ROWS
        _update_tile(first, min(first + TILE_ROWS, tokens), rows, bank, sizes)


@helper
def _update_tile(
    first: int,
    last: int,
    rows: tuple[int, int, int, int, int],
    bank: tuple[int, int, int, int],
    sizes: tuple[int, int, int],
) -> None:
    """Neighbours with the same adapter share each load of its weights."""
    out, out_stride, x, x_stride, shrunk = rows
    inputs, max_rank, outputs = sizes
    ranks, slots = integers(bank[2]), integers(bank[3])
    while first < last:
        slot, count = np.intp(slots[first]), 1
        while first + count < last and slots[first + count] == slot:
            count += 1
        if slot >= 0 and ranks[slot] > 0:
            rank = np.intp(ranks[slot])
            a = floats(bank[0]) + slot * inputs * max_rank
            b = floats(bank[1]) + slot * max_rank * outputs
            middle = floats(shrunk) + first * max_rank, max_rank
            left = floats(x) + first * x_stride, x_stride
            multiply(middle, left, (a, max_rank, LANES), (count, -(-rank // LANES), inputs), False)
            _expand((floats(out) + first * out_stride, out_stride), middle, b, count, rank, outputs)
        first += count


@helper
def _expand(
    out: tuple[Pointer, int], left: tuple[Pointer, int], b: Pointer, rows: int, rank: int, width: int
) -> None:
    multiply(out, left, (b, width, LANES), (rows, width // LANES, rank), True)
    for row in range(rows):
        for column in range(width - width % LANES, width):
            for k in range(rank):
                out[0][row * out[1] + column] += left[0][row * left[1] + k] * b[k * width + column]
