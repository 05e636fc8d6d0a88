"""The layers that models are made of. They hold weights, and no other state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.engine.layers.batch import Batch
from octavo.engine.layers.projection import Projection
from octavo.kernels.interface import Activation, AttentionSpec, HeadNorm, Kernels, KVCache

Layer = Callable[[Tensor], Tensor]


@dataclass(frozen=True, slots=True)
class TokenEmbedding:
    rows: Layer

    def __call__(self, batch: Batch) -> Tensor:
        if batch.virtual is None:
            return self.rows(batch.token_ids)
        x, (places, embeddings) = self.rows(batch.token_ids.clamp(min=0)), batch.virtual
        x[places] = embeddings.to(x.dtype)
        return x


@dataclass(frozen=True, slots=True)
class AddNorm:
    """Adds the last sublayer's output to the residual stream, and normalises it for the next."""

    kernels: Kernels
    weight: Tensor
    bias: Tensor | None
    eps: float
    dtype: torch.dtype | None = None  # of the result, if not the weight's

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        normed = self.kernels.add_norm(x, residual, self.weight, self.bias, self.eps)
        return normed if self.dtype is None else normed.to(self.dtype)

    def alone(self, x: Tensor) -> Tensor:
        """The norm of `x` itself, in the weight's type."""
        nothing = x.new_zeros(x.shape, dtype=torch.float32)
        return self.kernels.add_norm(x, nothing, self.weight, self.bias, self.eps)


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


@dataclass(frozen=True, slots=True)
class FeedForward:
    kernels: Kernels
    up: Projection  # if gated, the gate's rows and then its own
    down: Projection
    activation: Activation
    gated: bool
    widen: bool = False  # `down` works in float32

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        inner = self.up(x, batch).float() if self.widen else self.up(x, batch)
        return self.down(self.kernels.activate(inner, self.activation, self.gated), batch)


@dataclass(frozen=True, slots=True)
class Block:
    """A pre-norm transformer block. It returns its last update, for the next norm to add."""

    attention_norm: AddNorm
    attention: SelfAttention
    feed_forward_norm: AddNorm
    feed_forward: FeedForward
    cross: tuple[AddNorm, CrossAttention] | None = None

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        x = self.attention(self.attention_norm(x, residual), batch, cache)
        if self.cross is not None:
            norm, cross_attention = self.cross
            x = cross_attention(norm(x, residual), batch, cache)
        return self.feed_forward(self.feed_forward_norm(x, residual), batch)


@dataclass(frozen=True, slots=True)
class Stack:
    blocks: list[Block]
    final_norm: AddNorm

    def __call__(self, x: Tensor, batch: Batch, caches: list[KVCache]) -> Tensor:
        # Float32 in every dtype: T5's stream outgrows float16, and all models gain accuracy.
        residual = x.new_zeros(x.shape, dtype=torch.float32)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, residual, batch, cache)
        return self.final_norm(x, residual)
