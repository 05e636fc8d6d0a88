"""Makes empty layers for one backend, dtype, device and rank, and declares their weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.engine.errors import ConfigError
from octavo.engine.layers.batch import Layer
from octavo.engine.layers.embedding import TokenEmbedding, no_head
from octavo.engine.layers.experts import Experts
from octavo.engine.layers.norms import AddNorm, WideNorm
from octavo.engine.layers.projection import LoraSite, Projection
from octavo.engine.loading.checkpoint import ALL
from octavo.engine.loading.names import HEAD
from octavo.engine.loading.products import Part, ProductBuilder
from octavo.engine.loading.sharding import Axis, Fused, ShardedEmbedding, ShardedHead
from octavo.engine.loading.table import Binding, Transform, Weight, WeightTable
from octavo.kernels.collectives import Group
from octavo.kernels.interface import HeadNorm, Kernels, Linear, RoutingSpec
from octavo.kernels.packing import Encoding
from octavo.kernels.parameter import DenseParameter


@dataclass(frozen=True)
class LayerBuilder:
    """It reads no values: `load` fills the layers through `table`.

    So whatever a model derives from a weight must be a binding's transform. A `name` is a
    module's, without `.weight` or `.bias`, and `transposed` means stored as [in, out].
    """

    table: WeightTable
    kernels: Kernels
    dtype: torch.dtype
    device: torch.device
    group: Group
    quantization: Encoding | None = None  # for projections and experts that are stored plain
    expert_parallel: bool = False
    has_head: bool = True  # for logits

    def with_dtype(self, dtype: torch.dtype) -> Self:
        return replace(self, dtype=dtype)

    def on_every_rank(self) -> Self:
        """Each rank holds what it builds whole."""
        return replace(self, group=Group())

    def local_heads(self, heads: int) -> int:
        return len(Axis(heads).local_units(self.group))

    def column_parallel(
        self,
        outputs: Mapping[str, Axis | Fused],
        inputs: int,
        *,
        bias: bool = False,
        transposed: bool = False,
    ) -> Projection:
        """One matrix product for all the named projections. Ranks divide their outputs."""
        parts = [self._rows(name, axis, inputs) for name, axis in outputs.items()]
        linear = self._products(self.quantization, transposed).fused(parts, bias=bias)
        sites = []
        start = 0
        for part in parts:
            columns = slice(start, start + part.width)
            start += part.width
            site = LoraSite(inputs, part.outputs, ALL, part.rows, columns, self.dtype, self.device)
            self.table.weights[f"{part.name}.weight"].lora_site = site
            sites.append(site)
        return Projection(self.kernels, linear, sites)

    def row_parallel(
        self, name: str, inputs: Axis, outputs: int, *, bias: bool = False, transposed: bool = False
    ) -> Projection:
        """The projection after a column-parallel one. Ranks divide its inputs, and sum results."""
        part = self._columns(name, outputs, inputs)
        adds_bias = bias and self.group.rank == 0  # or the sum would hold it once per rank
        linear = self._products(self.quantization, transposed).linear([part], bias=adds_bias)
        if bias:
            self._declare(f"{name}.bias", outputs)

        site = LoraSite(inputs.length, outputs, part.columns, [ALL], ALL, self.dtype, self.device)
        self.table.weights[f"{name}.weight"].lora_site = site
        summed_over = self.group if self.group.size > 1 else None
        return Projection(self.kernels, linear, [site], summed_over)

    def replicated(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Linear:
        """A small projection that every rank holds whole."""
        part = Part(name, outputs, inputs, [slice(0, outputs)], slice(0, inputs))
        return self._products().linear([part], bias=bias)

    def experts(
        self,
        name: str,
        count: int,
        inner: Mapping[str, Axis],
        hidden: int,
        spec: RoutingSpec,
        activate: Layer,
        *,
        bias: bool = False,
    ) -> Experts:
        """Ranks divide each expert's width, or with `expert_parallel` the experts.

        `inner` has the outputs of an expert's first projections, whose units are its width.
        """
        one_expert = self  # builds an expert's parts: sliced among the ranks, or whole
        if self.expert_parallel:
            if count < self.group.size:
                raise ConfigError(
                    f"enable_expert_parallel needs an expert for each rank, but there are {count}"
                )
            spec = replace(spec, local_experts=Axis(count).local_units(self.group))
            one_expert = self.on_every_rank()

        [width] = {axis.units for axis in inner.values()}
        gate_ups = []
        downs = []
        for index in range(count):
            expert = f"{name}.experts.{index}"
            gate_up = [one_expert._rows(f"{expert}.{part}", inner[part], hidden) for part in inner]
            down = one_expert._columns(f"{expert}.down_proj", hidden, Axis(width))
            self._products().declare([*gate_up, down], bias=bias)
            if index in spec.local_experts:
                gate_ups.append(gate_up)
                downs.append([down])
        products = self._products(self.quantization)
        return Experts(
            self.kernels,
            router=self.replicated(f"{name}.gate", count, hidden, bias=bias),
            spec=spec,
            gate_up=products.grouped(gate_ups, bias=bias),
            down=products.grouped(downs, bias=bias and one_expert.group.rank == 0),
            activate=activate,
            group=self.group,
            weights_per_token=spec.top_k * 3 * width * hidden,  # gate, up and down
        )

    def embedding(self, name: str, count: int, size: int, rows: slice = ALL) -> Layer:
        """A lookup in `rows` of a stored [count, size] table."""
        weight = self._declare(f"{name}.weight", count, size)
        table = self._empty(len(range(count)[rows]), size)
        weight.bindings.append(Binding(DenseParameter(table), shard=(rows,)))
        return partial(F.embedding, weight=table)

    def token_embedding(self, name: str, count: int, size: int) -> TokenEmbedding:
        """Ranks divide the tokens."""
        lookup = self.embedding(name, count, size, Axis(count).shard(self.group))
        return self._over_all_tokens(lookup, count)

    def wide_embedding(self, name: str, count: int, size: int) -> TokenEmbedding:
        """For a table so large that a CPU should keep it in its checkpoint's type."""
        linear = self._products().linear([self._rows(name, Axis(count), size)], packed=False)
        return self._over_all_tokens(linear.rows, count)

    def vocabulary(
        self, name: str, count: int, size: int, *, tied: bool
    ) -> tuple[TokenEmbedding, Layer]:
        """The embedding and the output head. A stored head wins over a config that ties them."""
        if not self.has_head:
            return self.wide_embedding(name, count, size), no_head

        # A small model's head is much of what a step reads. fp8 would cost it too much precision.
        products = self._products("int8" if self.quantization == "int8" else None)
        if tied and HEAD not in self.table.headers:
            linear = products.linear([self._rows(name, Axis(count), size)], packed=False)
            embed = self._over_all_tokens(linear.rows, count)
        else:
            head = self._rows(HEAD.removesuffix(".weight"), Axis(count), size)
            linear = products.linear([head])
            embed = self.token_embedding(name, count, size)
        if self.group.size == 1:
            return embed, linear.unrounded
        return embed, ShardedHead(linear, count, self.group)

    def layer_norm(self, name: str, size: int, eps: float) -> AddNorm:
        weight = self._vector(f"{name}.weight", size)
        bias = self._vector(f"{name}.bias", size)
        return AddNorm(self.kernels, weight, bias, eps)

    def rms_norm(self, name: str, size: int, eps: float, *, zero_centered: bool = False) -> AddNorm:
        """A zero-centered norm scales by `1 + weight`, which is kept in float32."""
        if not zero_centered:
            return AddNorm(self.kernels, self._vector(f"{name}.weight", size), None, eps)
        weight = self._declare(f"{name}.weight", size)
        scale = self._empty(size, dtype=torch.float32)
        weight.bindings.append(Binding(DenseParameter(scale), transform=_plus_one))
        return AddNorm(self.kernels, scale, None, eps, self.dtype)

    def head_norm(
        self,
        heads: Mapping[str, int],
        head_dim: int,
        eps: float,
        *,
        zero_centered: bool = False,
        weightless: int = 0,
    ) -> HeadNorm:
        """One RMSNorm for all the named ones. Each has a weight that its heads share.

        `weightless` heads follow them.
        """
        num_heads = sum(self.local_heads(count) for count in [*heads.values(), weightless] if count)
        scales = self._empty(num_heads, head_dim, dtype=torch.float32).fill_(1)
        parameter = DenseParameter(scales, rounded_to=None if zero_centered else self.dtype)
        transform = _plus_one if zero_centered else None
        start = 0
        for name, count in heads.items():
            stop = start + self.local_heads(count)
            weight = self._declare(f"{name}.weight", head_dim)
            weight.bindings.append(Binding(parameter, slice(start, stop), transform=transform))
            start = stop
        return HeadNorm(scales, eps)

    def wide_norm(self, name: str, heads: Axis, eps: float) -> WideNorm:
        copies = max(self.group.size // heads.units, 1)
        norm = self.rms_norm(name, heads.length, eps)
        return WideNorm(norm, self.group, heads.shard(self.group), copies)

    def distance_bias(self, name: str, num_buckets: int, heads: int, buckets: Tensor) -> Tensor:
        """[local heads, distances], from a stored [buckets, heads] and each distance's bucket."""

        def by_distance(by_bucket: Tensor) -> Tensor:
            return by_bucket[buckets].T

        weight = self._declare(f"{name}.weight", num_buckets, heads)
        bias = self._empty(self.local_heads(heads), len(buckets), dtype=torch.float32)
        shard = (ALL, Axis(heads).shard(self.group))
        weight.bindings.append(Binding(DenseParameter(bias), shard=shard, transform=by_distance))
        return bias

    def floats(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: Axis | Fused,
        transform: Transform | None = None,
    ) -> Tensor:
        """This rank's rows of a small tensor, in float32. Here `name` is the tensor's own.

        A stored [rows] stays a vector. With more axes, the result is [those flattened, rows].
        """
        shards = rows.shards(self.group)
        ends = list(accumulate(shard.stop - shard.start for shard in shards))
        values = self._empty(math.prod(shape[1:]), ends[-1], dtype=torch.float32)
        parameter = DenseParameter(values.T.view(-1, *shape[1:]))
        weight = self._declare(name, *shape)
        for shard, (start, end) in zip(shards, pairwise([0, *ends]), strict=True):
            weight.bindings.append(Binding(parameter, slice(start, end), (shard,), transform))
        return values if shape[1:] else values[0]

    def _over_all_tokens(self, local_lookup: Layer, count: int) -> TokenEmbedding:
        if self.group.size == 1:
            return TokenEmbedding(local_lookup)
        local_tokens = Axis(count).local_units(self.group)
        return TokenEmbedding(ShardedEmbedding(local_lookup, local_tokens, self.group))

    def _products(
        self, quantization: Encoding | None = None, transposed: bool = False
    ) -> ProductBuilder:
        return ProductBuilder(
            self.table, self.kernels, self.dtype, self.device, quantization, transposed
        )

    def _rows(self, name: str, outputs: Axis | Fused, inputs: int) -> Part:
        return Part(name, outputs.length, inputs, outputs.shards(self.group), slice(0, inputs))

    def _columns(self, name: str, outputs: int, inputs: Axis) -> Part:
        return Part(name, outputs, inputs.length, [slice(0, outputs)], inputs.shard(self.group))

    def _vector(self, name: str, size: int) -> Tensor:
        weight = self._declare(name, size)
        vector = self._empty(size)
        weight.bindings.append(Binding(DenseParameter(vector)))
        return vector

    def _declare(self, name: str, *shape: int) -> Weight:
        return self.table.declare(name, shape)

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)


def _plus_one(weight: Tensor) -> Tensor:
    """In float32, since a 16-bit sum would round small weights away."""
    return weight.float() + 1
