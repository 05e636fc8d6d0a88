"""LoRA updates for any mix of adapters, without sorting the tokens.

A program takes one tile of tokens and one slot, and returns at once if no token there uses it. A
prompt's tile has one adapter, so it runs as a plain matrix product.
"""

import triton
import triton.language as tl
from torch import Tensor

from octavo.kernels.interface import RANK_TILE, LoraBank

_TOKEN_TILE = 16
_WIDTH_TILE = 128


def add_lora(out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor) -> None:
    tokens, outputs = out.shape
    num_slots, inputs, max_rank = bank.a.shape
    shrunk = x.new_empty((tokens, max_rank))
    grid = (triton.cdiv(tokens, _TOKEN_TILE), num_slots)
    tiles = {"TOKENS": _TOKEN_TILE, "RANKS": RANK_TILE, "WIDTH": _WIDTH_TILE, "MAX_RANK": max_rank}
    _shrink[(*grid, max_rank // RANK_TILE)](
        shrunk, x, bank.a, bank.ranks, slots, x.stride(0), tokens, INPUTS=inputs, **tiles
    )
    _expand[(*grid, triton.cdiv(outputs, _WIDTH_TILE))](
        out, shrunk, bank.b, bank.ranks, slots, out.stride(0), tokens, OUTPUTS=outputs, **tiles
    )


@triton.jit(do_not_specialize=["slots", "num_tokens"])
def _shrink(
    shrunk,
    x,
    a,
    ranks,
    slots,
    x_stride,
    num_tokens,
    INPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    MAX_RANK: tl.constexpr,
):
    """shrunk = x @ a"""
    slot = tl.program_id(1).to(tl.int64)
    first_rank = tl.program_id(2) * RANKS
    tokens, served = _tokens_of(slot, slots, num_tokens, TOKENS)
    if (tl.max(served.to(tl.int32)) > 0) & (first_rank < tl.load(ranks + slot)):
        columns = first_rank + tl.arange(0, RANKS)[None, :]
        total = tl.zeros((TOKENS, RANKS), tl.float32)
        for start in range(0, INPUTS, WIDTH):
            k = start + tl.arange(0, WIDTH)
            left = tl.load(x + tokens * x_stride + k, mask=served & (k < INPUTS), other=0.0)
            cells = a + (slot * INPUTS + k[:, None]) * MAX_RANK + columns
            right = tl.load(cells, mask=k[:, None] < INPUTS, other=0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        result = total.to(shrunk.dtype.element_ty)
        tl.store(shrunk + tokens * MAX_RANK + columns, result, mask=served)


@triton.jit(do_not_specialize=["slots", "num_tokens"])
def _expand(
    out,
    shrunk,
    b,
    ranks,
    slots,
    out_stride,
    num_tokens,
    OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    MAX_RANK: tl.constexpr,
):
    """out += shrunk @ b"""
    slot = tl.program_id(1).to(tl.int64)
    tokens, served = _tokens_of(slot, slots, num_tokens, TOKENS)
    rank = tl.load(ranks + slot)
    if (tl.max(served.to(tl.int32)) > 0) & (rank > 0):
        columns = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)[None, :]
        targets = out + tokens * out_stride + columns
        inside = columns < OUTPUTS
        total = tl.load(targets, mask=served & inside, other=0.0).to(tl.float32)
        for start in range(0, MAX_RANK, RANKS):
            if start < rank:
                k = start + tl.arange(0, RANKS)
                left = tl.load(shrunk + tokens * MAX_RANK + k, mask=served, other=0.0)
                cells = b + (slot * MAX_RANK + k[:, None]) * OUTPUTS + columns
                right = tl.load(cells, mask=inside, other=0.0)
                total = tl.dot(left, right, total, input_precision="ieee")
        tl.store(targets, total.to(out.dtype.element_ty), mask=served & inside)


@triton.jit
def _tokens_of(slot, slots, num_tokens, TOKENS: tl.constexpr):
    """This program's tokens, and which of them use `slot`; both [TOKENS, 1]."""
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    token_slots = tl.load(slots + tokens, mask=tokens < num_tokens, other=-1)
    return tokens, token_slots == slot
