"""Transformer blocks, and a stack of them. They hold weights, and no other state."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.engine.layers.attention import BorrowingAttention, CrossAttention, SelfAttention
from octavo.engine.layers.batch import Batch, LayerCache, Sublayer
from octavo.engine.layers.delta_net import GatedDeltaNet
from octavo.engine.layers.experts import Experts
from octavo.engine.layers.norms import AddNorm

Mixer = SelfAttention | BorrowingAttention | GatedDeltaNet


@dataclass(frozen=True, slots=True)
class Block:
    """A pre-norm transformer block. It returns its last update, for the next norm to add."""

    attention_norm: AddNorm
    attention: Mixer
    feed_forward_norm: AddNorm
    feed_forward: Sublayer  # or a mixture of experts
    cross: tuple[AddNorm, CrossAttention] | None = None

    @property
    def experts(self) -> Experts | None:
        return self.feed_forward if isinstance(self.feed_forward, Experts) else None

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        x = self.attention(self.attention_norm(x, residual), batch, cache)
        if self.cross is not None:
            norm, cross_attention = self.cross
            x = cross_attention(norm(x, residual), batch, cache)
        return self.feed_forward(self.feed_forward_norm(x, residual), batch)


@dataclass(frozen=True, slots=True)
class Stack:
    blocks: list[Block]
    final_norm: AddNorm

    def __call__(
        self, x: Tensor, batch: Batch, caches: list[LayerCache], *by_layer: Sequence[Tensor]
    ) -> Tensor:
        """`by_layer` are further arguments, for blocks that take them."""
        # Float32 in every dtype: T5's stream outgrows float16, and all models gain accuracy.
        residual = x.new_zeros(x.shape, dtype=torch.float32)
        for block, cache, *extras in zip(self.blocks, caches, *by_layer, strict=True):
            x = block(x, residual, batch, cache, *extras)
        return self.final_norm(x, residual)


@dataclass(frozen=True, slots=True)
class PostNormStack:
    """x = norm(x + sublayer(x)), with no final norm."""

    blocks: list[Block]

    def __call__(self, x: Tensor, batch: Batch, caches: list[LayerCache]) -> Tensor:
        for block, cache in zip(self.blocks, caches, strict=True):
            update = block.attention(x, batch, cache)
            x = block.attention_norm(update, residual=x.float())
            update = block.feed_forward(x, batch)
            x = block.feed_forward_norm(update, residual=x.float())
        return x
