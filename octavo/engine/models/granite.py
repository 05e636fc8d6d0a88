"""Granite: Llama with a multiplier on its embeddings, scores, sublayers and logits."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from octavo.engine.layers.batch import Batch, Layer, LayerCache, Sublayer
from octavo.engine.layers.blocks import Block
from octavo.engine.loading.builder import LayerBuilder
from octavo.engine.models.llama import Llama
from octavo.engine.models.moe import build_experts
from octavo.kernels.interface import AttentionSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class ScaledBlock(Block):
    """Each sublayer's output is scaled before it joins the residual stream."""

    multiplier: float

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        x = self.attention_norm(x, residual)
        x = self.attention(x, batch, cache).mul_(self.multiplier)
        x = self.feed_forward_norm(x, residual)
        return self.feed_forward(x, batch).mul_(self.multiplier)


class Granite(Llama):
    def __init__(self, config: Any, build: LayerBuilder, max_length: int | None) -> None:
        super().__init__(config, build, max_length)
        self.head = _divided(self.head, config.logits_scaling)

    def forward(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        x = self.embed(batch) * self._config.embedding_multiplier  # virtual tokens too
        return self.decoder(x, batch, caches)

    def _block(self, name: str, layer: int, layer_type: str) -> Block:
        plain = super()._block(name, layer, layer_type)
        return ScaledBlock(
            plain.attention_norm,
            plain.attention,
            plain.feed_forward_norm,
            plain.feed_forward,
            multiplier=self._config.residual_multiplier,
        )

    def _spec(self, window: int) -> AttentionSpec:
        return AttentionSpec(scale=self._config.attention_multiplier)


class GraniteMoe(Granite):
    naming = replace(
        Llama.naming,
        renames=(
            (r"\.block_sparse_moe\.", ".mlp."),
            (r"\.router\.(layer\.)?", ".gate."),
            (r"\.input_linear\.", ".experts.gate_up_proj."),
            (r"\.output_linear\.", ".experts.down_proj."),
        ),
    )

    def _feed_forward(self, name: str, layer: int) -> Sublayer:
        config = self._config
        count = config.num_local_experts
        width = config.intermediate_size
        return build_experts(self._build, name, config, count, width, renormalize=True)


def _divided(layer: Layer, divisor: float) -> Layer:
    """In place, since logits are large."""
    return lambda x: layer(x).div_(divisor)
