"""Self-attention and cross-attention over the paged KV cache."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from octavo.engine.layers.batch import Batch, LayerCache
from octavo.engine.layers.norms import WideNorm
from octavo.engine.layers.projection import Projection
from octavo.kernels.interface import AttentionSpec, HeadNorm, Kernels


class Rotary(NamedTuple):
    cos_sin: Tensor
    norm: HeadNorm | None = None  # applied before the rotation
    query_scales: Tensor | None = None  # [positions, 1, 1], applied after it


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
    qkv: Projection
    output: Projection
    spec: AttentionSpec
    rotary: Rotary | None = None
    wide_norms: WideNorms | None = None

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        kv = cache.kv
        kv_heads = kv.shape.kv_heads
        qkv = self.qkv(x, batch)
        if self.wide_norms is not None:
            self.wide_norms(qkv)
        qkv = qkv.view(x.shape[0], -1, kv.shape.head_dim)  # [tokens, all heads, head_dim]
        query_heads = qkv.shape[1] - 2 * kv_heads
        queries, keys, values = qkv.split_with_sizes((query_heads, kv_heads, kv_heads), 1)
        if self.rotary is not None:
            queries_and_keys = qkv[:, :-kv_heads]
            if self.rotary.norm is not None:
                self.kernels.norm_heads(queries_and_keys, self.rotary.norm)
            self.kernels.rotate(queries_and_keys, batch.positions, self.rotary.cos_sin)
            if self.rotary.query_scales is not None:
                queries *= self.rotary.query_scales[batch.positions]
        self.kernels.store_kv(keys, values, kv, batch.group_slots[cache.group])
        if batch.copies is not None:
            tokens, slots = batch.copies
            self.kernels.store_kv(keys[tokens], values[tokens], kv, slots[cache.group])
        attended = self.kernels.attention(queries, kv, batch.group_layouts[cache.group], self.spec)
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
        assert cache.cross is not None
        kv = cache.cross.kv
        key_value = self.key_value(encoded, batch).view(encoded.shape[0], -1, kv.shape.head_dim)
        keys, values = key_value.chunk(2, dim=1)
        self.kernels.store_kv(keys, values, kv, batch.group_slots[cache.cross.group])

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        assert cache.cross is not None
        kv = cache.cross.kv
        queries = self.query(x, batch).view(x.shape[0], -1, kv.shape.head_dim)
        layout = batch.group_layouts[cache.cross.group]
        attended = self.kernels.attention(queries, kv, layout, self.spec)
        return self.output(attended.flatten(1), batch)
