"""Turns stored tensors into layers for one backend, dtype, device and rank."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.engine.adapters import projection_name
from octavo.engine.errors import ConfigError
from octavo.engine.layers.embedding import Layer, TokenEmbedding
from octavo.engine.layers.norms import AddNorm
from octavo.engine.layers.projection import LoraSite, Projection
from octavo.engine.loading.sharding import Axis, Fused, ShardedEmbedding, ShardedHead
from octavo.engine.loading.weights import Part, Weights
from octavo.kernels.collectives import Group
from octavo.kernels.interface import Activation, Kernels, Linear

_ALL = slice(None)

# transformers' names for them
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class LayerBuilder:
    weights: Weights
    kernels: Kernels
    dtype: torch.dtype
    device: torch.device
    group: Group
    sites: dict[str, LoraSite] = field(default_factory=dict)  # by the names that adapters use

    def column_parallel(
        self,
        outputs: Mapping[str, Axis | Fused],
        inputs: int,
        *,
        bias: bool = False,
        transposed: bool = False,
    ) -> Projection:
        """One matrix product for all the named projections. Ranks divide their outputs."""
        sites, start = [], 0
        for name, axis in outputs.items():
            own = axis.slices(self.group)
            columns = slice(start, start := start + sum(rows.stop - rows.start for rows in own))
            sites.append(self._site(name, inputs, axis.length, _ALL, own, columns))
        return Projection(self.kernels, self._fused(outputs, inputs, bias, transposed), sites)

    def row_parallel(
        self, name: str, inputs: Axis, outputs: int, *, bias: bool = False, transposed: bool = False
    ) -> Projection:
        """The projection after a column-parallel one. Every rank gets its whole output."""
        [columns] = inputs.slices(self.group)
        weight = self._matrix(name, (outputs, inputs.length), (_ALL, columns), transposed)
        shift = self.weights.read(f"{name}.bias", outputs) if bias else None
        linear = self.kernels.linear(weight, None if self.group.rank else shift, self.dtype)
        site = self._site(name, inputs.length, outputs, columns, [_ALL], _ALL)
        return Projection(self.kernels, linear, [site], self.group if self.group.size > 1 else None)

    def whole(self, name: str, outputs: int, inputs: int) -> Linear:
        """A small projection that every rank repeats."""
        return self.kernels.linear(
            self.weights.read(f"{name}.weight", outputs, inputs), None, self.dtype
        )

    def per_head(self, name: str, rows: int, heads: int) -> Tensor:
        """A table with a column for each of this rank's heads."""
        [columns] = Axis(heads).slices(self.group)
        return self.weights.read(f"{name}.weight", rows, heads, part=(_ALL, columns))

    def own_heads(self, heads: int) -> int:
        return len(Axis(heads).share(self.group))

    def norm(self, name: str, size: int, eps: float, *, centered: bool = False) -> AddNorm:
        """RMSNorm, or LayerNorm if centered."""
        weight = self.weights.read(f"{name}.weight", size).to(self.dtype)
        bias = self.weights.read(f"{name}.bias", size).to(self.dtype) if centered else None
        return AddNorm(self.kernels, weight, bias, eps)

    def embedding(self, name: str, count: int, size: int, rows: slice = _ALL) -> Layer:
        table = self.weights.read(f"{name}.weight", count, size, part=(rows,))
        return partial(F.embedding, weight=table.to(self.dtype))

    def vocabulary(
        self, name: str, count: int, size: int, *, tied: bool, head: str = "lm_head"
    ) -> tuple[TokenEmbedding, Layer]:
        """The embedding and the output head. A stored head wins over a config that ties them."""
        tokens = Axis(count)
        tied = tied and f"{head}.weight" not in self.weights
        linear = self._fused({name if tied else head: tokens}, size, bias=False, transposed=False)
        embed = (
            linear.rows if tied else self.embedding(name, count, size, *tokens.slices(self.group))
        )
        if self.group.size == 1:
            return TokenEmbedding(embed), linear.unrounded
        embed = ShardedEmbedding(embed, tokens.share(self.group), self.group)
        return TokenEmbedding(embed), ShardedHead(linear, count, self.group)

    def _fused(
        self, outputs: Mapping[str, Axis | Fused], inputs: int, bias: bool, transposed: bool
    ) -> Linear:
        weights, biases = [], []
        for name, axis in outputs.items():
            for rows in axis.slices(self.group):
                weights.append(self._matrix(name, (axis.length, inputs), (rows, _ALL), transposed))
                if bias:
                    biases.append(self.weights.read(f"{name}.bias", axis.length, part=(rows,)))
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        return self.kernels.linear(weight, torch.cat(biases) if bias else None, self.dtype)

    def _site(
        self,
        name: str,
        inputs: int,
        outputs: int,
        own_in: slice,
        own_out: list[slice],
        columns: slice,
    ) -> LoraSite:
        site = LoraSite(inputs, outputs, own_in, own_out, columns, self.dtype, self.device)
        self.sites[projection_name(name)] = site
        return site

    def _matrix(self, name: str, shape: tuple[int, int], part: Part, transposed: bool) -> Tensor:
        """Both `shape` and `part` are [out, in], however the weight is stored."""
        if transposed:
            return self.weights.read(f"{name}.weight", *shape[::-1], part=part[::-1]).T
        return self.weights.read(f"{name}.weight", *shape, part=part)


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ConfigError(
            f"activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


def context_length(requested: int | None, trained: int) -> int:
    if requested is not None and requested > trained:
        raise ConfigError(
            f"max_model_len is {requested}, but the model has only {trained} positions"
        )
    return requested or trained
