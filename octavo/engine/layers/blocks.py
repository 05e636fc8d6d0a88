"""Transformer blocks, and a stack of them. They hold weights, and no other state."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.engine.cache_groups import CacheGroup
from octavo.engine.layers.attention import CrossAttention, SelfAttention
from octavo.engine.layers.batch import Batch, LayerCache
from octavo.engine.layers.norms import AddNorm

Sublayer = Callable[[Tensor, Batch], Tensor]


@dataclass(frozen=True, slots=True)
class Block:
    """A pre-norm transformer block. It returns its last update, for the next norm to add."""

    attention_norm: AddNorm
    attention: SelfAttention
    feed_forward_norm: AddNorm
    feed_forward: Sublayer  # or a mixture of experts
    cross: tuple[AddNorm, CrossAttention] | None = None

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

    def __call__(self, x: Tensor, batch: Batch, caches: list[LayerCache]) -> Tensor:
        # Float32 in every dtype: T5's stream outgrows float16, and all models gain accuracy.
        residual = x.new_zeros(x.shape, dtype=torch.float32)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, residual, batch, cache)
        return self.final_norm(x, residual)


def declare_cache_groups(blocks: list[Block], max_length: int) -> list[CacheGroup]:
    """A group for each kind of attention in a decoder. The full one comes first."""
    layers_by_window: dict[int, list[int]] = {}
    for layer, block in enumerate(blocks):
        window = block.attention.spec.window
        if window >= max_length:  # it never hides anything
            window = 0
        layers_by_window.setdefault(window, []).append(layer)
    groups = [
        CacheGroup("window" if window else "full", layers, window)
        for window, layers in sorted(layers_by_window.items())
    ]
    cross_layers = [layer for layer, block in enumerate(blocks) if block.cross is not None]
    if cross_layers:
        groups.append(CacheGroup("encoder", cross_layers))
    return groups
