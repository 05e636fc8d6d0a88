"""Gated DeltaNet: in place of attention, a state of fixed size that every token updates."""

from dataclasses import dataclass

from torch import Tensor

from octavo.engine.layers.batch import Batch, LayerCache
from octavo.engine.layers.projection import Projection
from octavo.kernels.interface import HeadNorm, Kernels
from octavo.kernels.recurrence import Decay, RecurrentState, StateShape


@dataclass(frozen=True, slots=True)
class GatedDeltaNet:
    kernels: Kernels
    shape: StateShape  # on this rank
    inputs: Projection  # queries, keys and values; the output's gates z; the rule's gates b and a
    taps: Tensor  # [taps, channels]
    unit_norm: HeadNorm  # of queries and keys
    decay: Decay
    output_norm: HeadNorm
    output: Projection

    def __call__(self, x: Tensor, batch: Batch, state: LayerCache) -> Tensor:
        assert isinstance(state, RecurrentState)
        kernels = self.kernels
        shape = self.shape
        widths = (shape.channels, shape.value_heads * shape.value_dim, 2 * shape.value_heads)
        qkv, z, gates = self.inputs(x, batch).split_with_sizes(widths, 1)

        qkv = kernels.convolve(qkv, self.taps, state, batch.scan_layout)
        queries_and_keys = qkv[:, : 2 * shape.key_heads * shape.key_dim]
        kernels.norm_heads(queries_and_keys.view(len(x), -1, shape.key_dim), self.unit_norm)
        y = kernels.delta_rule(qkv, gates, self.decay, state, batch.scan_layout)
        kernels.norm_heads(y, self.output_norm)
        return self.output(kernels.gate(y.flatten(1), z, "silu"), batch)
