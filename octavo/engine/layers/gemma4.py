"""Gemma 4's block, its experts and its per-layer inputs."""

from dataclasses import dataclass

from torch import Tensor

from octavo.engine.layers.batch import Batch, LayerCache
from octavo.engine.layers.blocks import Block
from octavo.engine.layers.embedding import TokenEmbedding
from octavo.engine.layers.experts import Experts
from octavo.engine.layers.norms import AddNorm
from octavo.engine.layers.projection import Projection
from octavo.kernels.interface import Activation, HeadNorm, Kernels


@dataclass(frozen=True, slots=True)
class LayerInputs:
    """A small vector of each token for each layer, from a table and from its embedding."""

    kernels: Kernels
    table: TokenEmbedding
    projection: Projection
    norm: HeadNorm

    def __call__(self, x: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        size = (len(x), *self.norm.weights.shape)  # [tokens, layers, width]
        projected = (self.projection(x, batch) * x.shape[1] ** -0.5).view(size)
        self.kernels.norm_heads(projected, self.norm)
        own = self.table.rows(batch.token_ids.clamp(min=0))  # a virtual token counts as padding
        return ((projected + own.view(size)) * 2**-0.5).unbind(1)


@dataclass(frozen=True, slots=True)
class InputGate:
    """Lets the residual stream choose what it takes of its layer's input."""

    kernels: Kernels
    gate: Projection
    activation: Activation
    output: Projection
    norm: AddNorm

    def __call__(self, residual: Tensor, layer_input: Tensor, batch: Batch) -> Tensor:
        gates = self.gate(residual.to(layer_input.dtype), batch)
        gated = self.kernels.gate(layer_input, gates, self.activation)
        return self.norm.alone(self.output(gated, batch))


@dataclass(frozen=True, slots=True)
class SideExperts:
    """They run beside the feed-forward sublayer, and each of the two is normalised by itself."""

    router_norm: AddNorm
    input_norm: AddNorm
    experts: Experts
    output_norm: AddNorm
    dense_norm: AddNorm

    def __call__(self, dense: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        router_input = self.router_norm.alone(residual).to(dense.dtype)
        routed = self.experts(self.input_norm.alone(residual), batch, router_input)
        return self.dense_norm.alone(dense) + self.output_norm.alone(routed)


@dataclass(frozen=True, slots=True, kw_only=True)
class Gemma4Block(Block):
    post_attention_norm: AddNorm
    post_feed_forward_norm: AddNorm
    side: SideExperts | None
    input_gate: InputGate | None
    scalar: Tensor  # [1]

    @property
    def experts(self) -> Experts | None:
        return None if self.side is None else self.side.experts

    def __call__(
        self,
        x: Tensor,
        residual: Tensor,
        batch: Batch,
        cache: LayerCache,
        layer_input: Tensor | None = None,
    ) -> Tensor:
        x = self.attention_norm(x, residual)
        x = self.attention(x, batch, cache)
        x = self.post_attention_norm.alone(x)

        x = self.feed_forward_norm(x, residual)
        x = self.feed_forward(x, batch)
        if self.side is not None:
            x = self.side(x, residual, batch)
        x = self.post_feed_forward_norm.alone(x)

        if self.input_gate is not None and layer_input is not None:
            residual += x
            x = self.input_gate(residual, layer_input, batch)
        residual *= self.scalar
        return x.mul_(self.scalar)
