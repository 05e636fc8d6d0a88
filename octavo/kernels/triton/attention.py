"""Launches the attention kernel. No grid depends on a span's length, which only the device knows.

Short spans, which decode or verify a draft, have few queries and many keys. They get a small tile,
and several programs share their keys, or a small batch would leave most of the GPU idle. A prefix
that decoding spans share is read by a launch of its own, as further parts of each.
"""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from octavo.kernels.interface import AttentionSpec, KVCache, PagedLayout, SharedPrefixes
from octavo.kernels.triton.attention_kernel import attend, attend_shared, merge_splits
from octavo.kernels.triton.small_floats import as_bits
from octavo.kernels.triton.tiles import Tile, Tiles, attention_tile

SHORT_SPAN = 8  # the most tokens
LONG_SPAN = 129  # the fewest

_MIN_DOT = 16  # the smallest side that tensor cores multiply
_MAX_PARTS = 32
_MAX_SHARED_SPLITS = 8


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

    @property
    def shared(self) -> SharedPrefixes | None:
        return None if self.spec.window else self.layout.shared

    def arguments(self, tile: Tile) -> dict[str, Any]:
        """Those that both kernels take."""
        _, queries, cache, layout, spec = self
        bias = spec.distance_bias
        return {
            "queries": queries,
            "key_cache": as_bits(cache.keys),
            "value_cache": as_bits(cache.values),
            "query_starts": layout.query_starts,
            "kv_lengths": layout.kv_lengths,
            "tables": layout.block_tables,
            "bias": bias,
            "spans": len(layout.kv_lengths),
            "query_stride": queries.stride(0),
            "table_stride": layout.block_tables.stride(0),
            "scale": spec.scale,
            "KV_HEADS": cache.shape.kv_heads,
            "GROUP": self.group,
            "HEAD_DIM": cache.shape.head_dim,
            "BLOCK_SIZE": cache.shape.block_size,
            "BLOCK_STRIDE": cache.keys.stride(0),
            "SOFT_CAP": spec.soft_cap,
            "BIAS_REACH": 0 if bias is None else bias.shape[1] // 2,
            "TILE_ROWS": self.tile_rows(tile),
            "TILE_KEYS": tile.depth,
            "TILE_DIM": self.tile_dim,
            **tile.options,
        }

    def tile(self, tiles: Tiles, role: str) -> Tile:
        return attention_tile(tiles, role, self.cache.shape.head_dim, self.queries.dtype)

    def tile_rows(self, tile: Tile) -> int:
        """At least one token's heads."""
        return max(tile.rows, int(triton.next_power_of_2(self.group)))


def attention(
    queries: Tensor, cache: KVCache, layout: PagedLayout, spec: AttentionSpec, tiles: Tiles
) -> Tensor:
    operands = _Operands(queries.new_empty(queries.shape), queries, cache, layout, spec)
    _attend_short(operands, operands.tile(tiles, "decode"), operands.tile(tiles, "prefill"))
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


def _attend_short(operands: _Operands, tile: Tile, shared_tile: Tile) -> None:
    out = operands.out
    layout = operands.layout
    shared = operands.shared
    shape = operands.cache.shape
    heads = out.shape[1]
    spans = len(layout.kv_lengths)
    longest = min(layout.max_query_length, SHORT_SPAN)
    tiles_per_span = triton.cdiv(longest, operands.tile_rows(tile) // operands.group)
    key_tiles = triton.cdiv(layout.block_tables.shape[1] * shape.block_size, tile.depth)
    shared_tiles = triton.cdiv(spans, operands.tile_rows(shared_tile) // operands.group)
    shared_splits = 0
    if shared is not None:  # its programs are larger, so half as many fill the GPU
        wanted = tile.programs // (2 * shared_tiles * shape.kv_heads)
        shared_splits = max(1, min(wanted, key_tiles, _MAX_SHARED_SPLITS))
    splits_to_fill_gpu = tile.programs // (spans * shape.kv_heads)
    splits = max(1, min(splits_to_fill_gpu, key_tiles, _MAX_PARTS - shared_splits))
    num_parts = splits + shared_splits

    # With one part, the kernel writes `out` itself.
    size = (spans, longest, heads, num_parts) if num_parts > 1 else (1,)
    log_totals = out.new_empty(size, dtype=torch.float32)
    parts = log_totals.new_empty((*size, shape.head_dim))
    shared_lengths = None if shared is None else shared.lengths
    common = {"shared_lengths": shared_lengths, "short_span": longest, "num_parts": num_parts}
    attend[(spans * tiles_per_span, shape.kv_heads, splits)](
        out,
        parts,
        log_totals,
        sinks=operands.spec.sinks,
        CAUSAL=operands.spec.causal,
        WINDOW=operands.spec.window,
        SHORT=True,
        **common,
        **operands.arguments(tile),
    )
    if shared is not None:
        partial_tiles = spans // 2  # at most one for each cohort
        attend_shared[(shared_tiles + partial_tiles, shape.kv_heads, shared_splits)](
            parts,
            log_totals,
            members=shared.members,
            cohort_starts=shared.starts,
            **common,
            **operands.arguments(shared_tile),
        )
    if num_parts > 1:
        merge_splits[(spans, longest, heads)](
            out,
            parts,
            log_totals,
            layout.query_starts,
            shared_lengths,
            num_parts,
            splits,
            HEAD_DIM=shape.head_dim,
            TILE_SPLITS=_MAX_PARTS,
            TILE_DIM=operands.tile_dim,
        )


def _attend_longer_than(short_span: int, operands: _Operands, tile: Tile) -> None:
    whole_tiles = len(operands.queries) // (operands.tile_rows(tile) // operands.group)
    partial_tiles = len(operands.layout.kv_lengths)  # at most one for each span
    attend[(whole_tiles + partial_tiles, operands.cache.shape.kv_heads)](
        operands.out,
        parts=None,
        log_totals=None,
        shared_lengths=None,
        short_span=short_span,
        num_parts=1,
        sinks=operands.spec.sinks,
        CAUSAL=operands.spec.causal,
        WINDOW=operands.spec.window,
        SHORT=False,
        **operands.arguments(tile),
    )
