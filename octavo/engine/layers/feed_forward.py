"""The feed-forward sublayer."""

from dataclasses import dataclass

from torch import Tensor

from octavo.engine.layers.batch import Batch
from octavo.engine.layers.projection import Projection
from octavo.kernels.interface import Activation, Kernels


@dataclass(frozen=True, slots=True)
class FeedForward:
    kernels: Kernels
    up: Projection  # if gated, the gate's rows and then its own
    down: Projection
    activation: Activation
    gated: bool
    widen: bool = False  # `down` works in float32

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        inner = self.up(x, batch)
        if self.widen:
            inner = inner.float()
        activated = self.kernels.activate(inner, self.activation, self.gated)
        return self.down(activated, batch)
