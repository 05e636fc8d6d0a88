"""Per-layer inputs: every layer sees the token again, through a table of its own."""

from dataclasses import dataclass

from torch import Tensor

from octavo.engine.layers.batch import Batch
from octavo.engine.layers.embedding import TokenEmbedding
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
        looked_up = self.table.rows(batch.token_ids.clamp(min=0))  # a virtual token is padding
        return ((projected + looked_up.view(size)) * 2**-0.5).unbind(1)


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
