"""Self-attention and cross-attention over the paged KV cache."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from octavo.engine.layers.batch import Batch
from octavo.engine.layers.projection import Projection
from octavo.kernels.interface import AttentionSpec, HeadNorm, Kernels, KVCache


class Rotary(NamedTuple):
    cos_sin: Tensor
    norm: HeadNorm | None = None  # comes first


@dataclass(frozen=True, slots=True)
class SelfAttention:
    kernels: Kernels
    qkv: Projection
    output: Projection
    spec: AttentionSpec
    rotary: Rotary | None = None

    def __call__(self, x: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        kv_heads = cache.shape.kv_heads
        # [tokens, all heads, head_dim]
        qkv = self.qkv(x, batch).view(x.shape[0], -1, cache.shape.head_dim)
        if self.rotary is not None:
            queries_and_keys = qkv[:, :-kv_heads]
            if self.rotary.norm is not None:
                self.kernels.norm_heads(queries_and_keys, self.rotary.norm)
            self.kernels.rotate(queries_and_keys, batch.positions, self.rotary.cos_sin)
        queries, keys, values = qkv.split_with_sizes(
            (qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads), 1
        )
        self.kernels.store_kv(keys, values, cache, batch.slots)
        attended = self.kernels.attention(queries, cache, batch.layout, self.spec)
        return self.output(attended.flatten(1), batch)


@dataclass(frozen=True, slots=True)
class CrossAttention:
    kernels: Kernels
    query: Projection
    key_value: Projection
    output: Projection
    spec: AttentionSpec

    def store(self, encoded: Tensor, batch: Batch, cache: KVCache) -> None:
        key_value = self.key_value(encoded, batch).view(encoded.shape[0], -1, cache.shape.head_dim)
        keys, values = key_value.chunk(2, dim=1)
        self.kernels.store_kv(keys, values, cache, batch.slots)

    def __call__(self, x: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        assert batch.cross_layout is not None
        queries = self.query(x, batch).view(x.shape[0], -1, cache.shape.head_dim)
        attended = self.kernels.attention(queries, cache, batch.cross_layout, self.spec)
        return self.output(attended.flatten(1), batch)
