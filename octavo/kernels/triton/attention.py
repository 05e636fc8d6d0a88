"""Launches the attention kernel. No grid depends on a span's length, which only the device knows.

Short spans, which decode or verify a draft, have few queries and many keys. They get a small tile,
and several programs share their keys, or a small batch would leave most of the GPU idle.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from octavo.kernels.interface import AttentionSpec, KVCache, PagedLayout
from octavo.kernels.triton.attention_kernel import attend, merge_splits
from octavo.kernels.triton.small_floats import as_bits
from octavo.kernels.triton.tiles import Tile, Tiles, attention_tile

SHORT_SPAN = 8  # the most tokens
LONG_SPAN = 129  # the fewest

_MIN_DOT = 16  # the smallest side that tensor cores multiply
_MAX_SPLITS = 32


class _Operands(NamedTuple):
    out: Tensor
    queries: Tensor
    cache: KVCache
    layout: PagedLayout
    spec: AttentionSpec

    @property
    def group(self) -> int:
        return self.queries.shape[1] // self.cache.shape.kv_heads

    @property
    def tile_dim(self) -> int:
        return max(_MIN_DOT, int(triton.next_power_of_2(self.cache.shape.head_dim)))

    def tile(self, tiles: Tiles, role: str) -> Tile:
        return attention_tile(tiles, role, self.cache.shape.head_dim, self.queries.dtype)

    def tile_rows(self, tile: Tile) -> int:
        """At least one token's heads."""
        return max(tile.rows, int(triton.next_power_of_2(self.group)))


def attention(
    queries: Tensor, cache: KVCache, layout: PagedLayout, spec: AttentionSpec, tiles: Tiles
) -> Tensor:
    operands = _Operands(queries.new_empty(queries.shape), queries, cache, layout, spec)
    _attend_short(operands, operands.tile(tiles, "decode"))
    if layout.max_query_length > SHORT_SPAN:
        # A bias, or decoding FP8, takes the registers that the larger tile would need.
        is_plain = spec.distance_bias is None and cache.keys.dtype == queries.dtype
        is_long = layout.max_query_length >= LONG_SPAN and is_plain
        tile = operands.tile(tiles, "long prefill" if is_long else "prefill")
        _attend_longer_than(SHORT_SPAN, operands, tile)
    return operands.out


def invariant_attention(
    queries: Tensor, cache: KVCache, layout: PagedLayout, spec: AttentionSpec, tiles: Tiles
) -> Tensor:
    """One compiled kernel for every span, so a query's sums have one order however it is batched.

    Splits at fixed positions would keep that order too, but only if prefill merged them exactly as
    decode does, and two kernels may be compiled to round differently.
    """
    operands = _Operands(queries.new_empty(queries.shape), queries, cache, layout, spec)
    _attend_longer_than(0, operands, operands.tile(tiles, "prefill"))
    return operands.out


def _attend_short(operands: _Operands, tile: Tile) -> None:
    out = operands.out
    layout = operands.layout
    shape = operands.cache.shape
    heads = out.shape[1]
    spans = len(layout.kv_lengths)
    longest = min(layout.max_query_length, SHORT_SPAN)
    tiles_per_span = triton.cdiv(longest, operands.tile_rows(tile) // operands.group)
    max_keys = layout.block_tables.shape[1] * shape.block_size
    splits_to_fill_gpu = tile.programs // (spans * shape.kv_heads)
    splits = max(1, min(splits_to_fill_gpu, triton.cdiv(max_keys, tile.depth), _MAX_SPLITS))

    # Without splits, the kernel writes `out` itself.
    size = (spans, longest, heads, splits) if splits > 1 else (1,)
    log_totals = out.new_empty(size, dtype=torch.float32)
    parts = log_totals.new_empty((*size, shape.head_dim))
    grid = (spans * tiles_per_span, shape.kv_heads, splits)
    _launch(operands, tile, grid, longest, parts, log_totals)
    if splits > 1:
        merge_splits[(spans, longest, heads)](
            out,
            parts,
            log_totals,
            layout.query_starts,
            splits,
            HEAD_DIM=shape.head_dim,
            TILE_SPLITS=_MAX_SPLITS,
            TILE_DIM=operands.tile_dim,
        )


def _attend_longer_than(short_span: int, operands: _Operands, tile: Tile) -> None:
    whole_tiles = len(operands.queries) // (operands.tile_rows(tile) // operands.group)
    partial_tiles = len(operands.layout.kv_lengths)  # at most one for each span
    grid = (whole_tiles + partial_tiles, operands.cache.shape.kv_heads)
    _launch(operands, tile, grid, short_span, parts=None, log_totals=None)


def _launch(
    operands: _Operands,
    tile: Tile,
    grid: tuple[int, ...],
    short_span: int,
    parts: Tensor | None,
    log_totals: Tensor | None,
) -> None:
    out, queries, cache, layout, spec = operands
    bias = spec.distance_bias
    attend[grid](
        out,
        parts,
        log_totals,
        queries,
        as_bits(cache.keys),
        as_bits(cache.values),
        layout.query_starts,
        layout.kv_lengths,
        layout.block_tables,
        bias,
        len(layout.kv_lengths),
        short_span,
        queries.stride(0),
        layout.block_tables.stride(0),
        spec.scale,
        KV_HEADS=cache.shape.kv_heads,
        GROUP=operands.group,
        HEAD_DIM=cache.shape.head_dim,
        BLOCK_SIZE=cache.shape.block_size,
        CAUSAL=spec.causal,
        WINDOW=spec.window,
        SOFT_CAP=spec.soft_cap,
        BIAS_REACH=0 if bias is None else bias.shape[1] // 2,
        SHORT=parts is not None,
        TILE_ROWS=operands.tile_rows(tile),
        TILE_KEYS=tile.depth,
        TILE_DIM=operands.tile_dim,
        **tile.options,
    )
