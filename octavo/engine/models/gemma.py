"""Gemma 2 and 3: Llama with a norm after each sublayer too, scaled embeddings and soft caps."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from octavo.engine.errors import ConfigError
from octavo.engine.layers.batch import Batch, Layer, LayerCache
from octavo.engine.layers.blocks import Block
from octavo.engine.layers.embedding import TokenEmbedding, scaled
from octavo.engine.layers.norms import AddNorm
from octavo.engine.loading.builder import LayerBuilder
from octavo.engine.models.llama import Llama
from octavo.kernels.interface import AttentionSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class SandwichBlock(Block):
    """Each sublayer's output is normalised before it joins the residual stream."""

    post_attention_norm: AddNorm
    post_feed_forward_norm: AddNorm

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        x = self.attention_norm(x, residual)
        x = self.attention(x, batch, cache)
        x = self.post_attention_norm.alone(x)
        x = self.feed_forward_norm(x, residual)
        x = self.feed_forward(x, batch)
        return self.post_feed_forward_norm.alone(x)


class Gemma2(Llama):
    has_windows = True
    has_zero_centered_norms = True

    def __init__(self, config: Any, build: LayerBuilder, max_length: int | None) -> None:
        if getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision"):
            raise ConfigError("use_bidirectional_attention is not supported")
        super().__init__(config, build, max_length)
        self.embed = times_root(self.embed, config.hidden_size, build.dtype)
        if config.final_logit_softcapping:
            self.head = _soft_capped(self.head, config.final_logit_softcapping)

    def _block(self, name: str, layer: int, layer_type: str) -> Block:
        return SandwichBlock(
            attention_norm=self._norm(f"{name}.input_layernorm"),
            attention=self._attention(f"{name}.self_attn", layer_type),
            post_attention_norm=self._norm(f"{name}.post_attention_layernorm"),
            feed_forward_norm=self._norm(f"{name}.pre_feedforward_layernorm"),
            feed_forward=self._feed_forward(f"{name}.mlp", layer),
            post_feed_forward_norm=self._norm(f"{name}.post_feedforward_layernorm"),
        )

    def _spec(self, window: int) -> AttentionSpec:
        return AttentionSpec(
            scale=self._config.query_pre_attn_scalar**-0.5,
            window=window,
            soft_cap=self._config.attn_logit_softcapping or 0.0,
        )


class Gemma3(Gemma2):
    has_head_norms = True

    def _spec(self, window: int) -> AttentionSpec:
        return replace(super()._spec(window), soft_cap=0.0)  # transformers never applies it here


def times_root(embed: TokenEmbedding, size: int, dtype: torch.dtype) -> TokenEmbedding:
    """The root is rounded to the dtype, as it was in training."""
    return TokenEmbedding(scaled(embed.rows, torch.tensor(size**0.5).to(dtype).item()))


def _soft_capped(layer: Layer, cap: float) -> Layer:
    """cap * tanh(y / cap), in place, since logits are large."""
    return lambda x: layer(x).div_(cap).tanh_().mul_(cap)
