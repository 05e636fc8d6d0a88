"""Self-attention and cross-attention over the paged KV cache."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from octavo.engine.layers.batch import Batch, LayerCache, PagedCache, Sublayer
from octavo.engine.layers.norms import WideNorm
from octavo.engine.layers.projection import Projection
from octavo.kernels.interface import AttentionSpec, HeadNorm, Kernels


class Rotary(NamedTuple):
    cos_sin: Tensor
    norm: HeadNorm | None = None  # of the first heads, before the rotation; it may reach the values
    query_scales: Tensor | None = None  # [positions, 1, 1], applied after it

    def __call__(self, kernels: Kernels, heads: Tensor, count: int, positions: Tensor) -> None:
        """Rotates the first `count` of [tokens, heads, head_dim], in place."""
        if self.norm is not None:
            kernels.norm_heads(heads[:, : len(self.norm.weights)], self.norm)
        kernels.rotate(heads[:, :count], positions, self.cos_sin)


class WideNorms(NamedTuple):
    """OLMoE's: they span all heads, and then queries, keys and values are clamped."""

    queries: WideNorm
    keys: WideNorm
    clip: float | None

    def __call__(self, qkv: Tensor) -> None:
        """[tokens, all heads * head_dim], in place."""
        self.queries(qkv.narrow(1, 0, self.queries.width))
        self.keys(qkv.narrow(1, self.queries.width, self.keys.width))
        if self.clip is not None:
            qkv.clamp_(-self.clip, self.clip)


@dataclass(frozen=True, slots=True)
class SelfAttention:
    kernels: Kernels
    qkv: Sublayer
    output: Projection
    spec: AttentionSpec
    rotary: Rotary | None = None
    wide_norms: WideNorms | None = None
    gate_width: int = 0  # columns in front of the queries, whose sigmoids scale the result
    kv_shape: tuple[int, int] | None = None  # its KV heads and their size, if not the model's

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        assert isinstance(cache, PagedCache)
        kv = cache.kv
        kv_heads = kv.shape.kv_heads
        projected = self.qkv(x, batch)
        qkv = projected[:, self.gate_width :] if self.gate_width else projected
        if self.wide_norms is not None:
            self.wide_norms(qkv)
        qkv = qkv.view(x.shape[0], -1, kv.shape.head_dim)  # [tokens, all heads, head_dim]
        query_heads = qkv.shape[1] - 2 * kv_heads
        queries, keys, values = qkv.split_with_sizes((query_heads, kv_heads, kv_heads), 1)
        if self.rotary is not None:
            self.rotary(self.kernels, qkv, query_heads + kv_heads, batch.positions)
            if self.rotary.query_scales is not None:
                queries *= self.rotary.query_scales[batch.positions]
        self.kernels.store_kv(keys, values, kv, batch.group_slots[cache.group])
        if batch.copies is not None:
            tokens, slots = batch.copies
            self.kernels.store_kv(keys[tokens], values[tokens], kv, slots[cache.group])
        layout = batch.group_layouts[cache.group]
        attended = self.kernels.attention(queries, kv, layout, self.spec).flatten(1)
        if self.gate_width:
            attended = self.kernels.gate(attended, projected[:, : self.gate_width], "sigmoid")
        return self.output(attended, batch)


@dataclass(frozen=True, slots=True)
class BorrowingAttention:
    """It has only queries, and reads the KV of an earlier layer."""

    kernels: Kernels
    query: Projection
    output: Projection
    spec: AttentionSpec
    rotary: Rotary
    lender: int  # the index of that layer

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        assert isinstance(cache, PagedCache)
        queries = self.query(x, batch).view(x.shape[0], -1, cache.kv.shape.head_dim)
        self.rotary(self.kernels, queries, queries.shape[1], batch.positions)
        layout = batch.group_layouts[cache.group]
        attended = self.kernels.attention(queries, cache.kv, layout, self.spec)
        return self.output(attended.flatten(1), batch)


@dataclass(frozen=True, slots=True)
class CrossAttention:
    kernels: Kernels
    query: Projection
    key_value: Projection
    output: Projection
    spec: AttentionSpec

    def store(self, encoded: Tensor, batch: Batch, cache: LayerCache) -> None:
        """Keep the KV of the encoder's output. `batch` is the encoder's."""
        assert isinstance(cache, PagedCache)
        assert cache.cross is not None
        kv = cache.cross.kv
        key_value = self.key_value(encoded, batch).view(encoded.shape[0], -1, kv.shape.head_dim)
        keys, values = key_value.chunk(2, dim=1)
        self.kernels.store_kv(keys, values, kv, batch.group_slots[cache.cross.group])

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        assert isinstance(cache, PagedCache)
        assert cache.cross is not None
        kv = cache.cross.kv
        queries = self.query(x, batch).view(x.shape[0], -1, kv.shape.head_dim)
        layout = batch.group_layouts[cache.cross.group]
        attended = self.kernels.attention(queries, kv, layout, self.spec)
        return self.output(attended.flatten(1), batch)
