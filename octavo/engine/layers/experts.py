"""A mixture of experts, in place of the feed-forward sublayer or beside it."""

from dataclasses import dataclass

from torch import Tensor

from octavo.engine.layers.batch import Batch, Layer
from octavo.engine.layers.feed_forward import FeedForward
from octavo.engine.layers.norms import AddNorm
from octavo.kernels.collectives import Group
from octavo.kernels.interface import GroupedLinear, Kernels, Linear, RoutingSpec


@dataclass(frozen=True, slots=True)
class SharedExpert:
    """Every token passes it, weighted by a gate of its own."""

    feed_forward: FeedForward  # it returns only this rank's share of the sum
    gate: Linear

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        # torch's sigmoid rounds the last elements of a tensor differently, and its exp does not.
        inverse_sigmoid = self.gate.unrounded(x).neg().exp_().add_(1)  # [tokens, 1]
        return self.feed_forward(x, batch) / inverse_sigmoid


@dataclass(frozen=True, slots=True)
class Experts:
    """A rank holds a slice of every expert, or some experts whole. Either way, the ranks sum."""

    kernels: Kernels
    router: Linear
    spec: RoutingSpec
    gate_up: GroupedLinear
    down: GroupedLinear
    activate: Layer  # [rows, 2 * width] -> [rows, width]
    group: Group
    weights_per_token: int  # in its chosen experts, on all ranks together
    shared: SharedExpert | None = None

    def __call__(self, x: Tensor, batch: Batch, router_input: Tensor | None = None) -> Tensor:
        logits = self.router.unrounded(x if router_input is None else router_input)
        routing = self.kernels.route(logits, self.spec, batch.num_unpadded)
        inner = self.gate_up(x, routing.starts, routing.tokens)  # [tokens * top_k, 2 * width]
        out = self.kernels.combine(self.down(self.activate(inner), routing.starts), routing)
        if self.shared is not None:
            out += self.shared(x, batch)
        return self.group.sum(out)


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
