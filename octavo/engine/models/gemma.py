"""Gemma 2 and 3: Llama with a norm after each sublayer too, scaled embeddings and soft caps."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from octavo.engine.errors import ConfigError
from octavo.engine.layers.batch import Batch
from octavo.engine.layers.blocks import Block
from octavo.engine.layers.embedding import TokenEmbedding
from octavo.engine.layers.norms import AddNorm
from octavo.engine.loading.builder import LayerBuilder
from octavo.engine.models.llama import Llama
from octavo.kernels.interface import AttentionSpec, KVCache


@dataclass(frozen=True, slots=True, kw_only=True)
class SandwichBlock(Block):
    after_attention: AddNorm
    after_feed_forward: AddNorm

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        x = self.attention(self.attention_norm(x, residual), batch, cache)
        x = self.feed_forward(
            self.feed_forward_norm(self.after_attention.alone(x), residual), batch
        )
        return self.after_feed_forward.alone(x)


class Gemma2(Llama):
    has_windows = True

    def __init__(self, config: Any, build: LayerBuilder, max_length: int | None) -> None:
        if getattr(config, "use_bidirectional_attention", False):
            raise ConfigError("use_bidirectional_attention is not supported")
        super().__init__(config, build, max_length)
        rows, head, cap = self._embed.rows, self.head, config.final_logit_softcapping
        scale = torch.tensor(config.hidden_size**0.5).to(build.dtype).item()  # rounded, as trained
        self._embed = TokenEmbedding(lambda token_ids: rows(token_ids) * scale)
        if cap:
            self.head = lambda hidden: head(hidden).div_(cap).tanh_().mul_(cap)

    def _block(self, name: str, kind: str) -> Block:
        def norm(place: str) -> AddNorm:
            return self._norm(f"{name}.{place}_layernorm", self._config.hidden_size)

        return SandwichBlock(
            norm("input"),
            self._attention(f"{name}.self_attn", kind),
            norm("pre_feedforward"),
            self._feed_forward(f"{name}.mlp"),
            after_attention=norm("post_attention"),
            after_feed_forward=norm("post_feedforward"),
        )

    def _norm(self, name: str, size: int) -> AddNorm:
        """Weights are stored as their distance from 1, which a half-width sum would round away."""
        norm = replace(self._build, dtype=torch.float32).norm(name, size, self._config.rms_norm_eps)
        return replace(norm, weight=norm.weight + 1, dtype=self._build.dtype)

    def _spec(self, window: int) -> AttentionSpec:
        scale, cap = self._config.query_pre_attn_scalar**-0.5, self._config.attn_logit_softcapping
        return AttentionSpec(scale, window=window, soft_cap=cap or 0.0)


class Gemma3(Gemma2):
    has_head_norms = True

    def _spec(self, window: int) -> AttentionSpec:
        return replace(super()._spec(window), soft_cap=0.0)  # transformers never applies it here
