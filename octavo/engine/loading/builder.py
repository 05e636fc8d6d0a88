"""Makes empty layers for one backend, dtype, device and rank, and declares their weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.engine.layers.embedding import Layer, TokenEmbedding
from octavo.engine.layers.norms import AddNorm
from octavo.engine.layers.projection import LoraSite, Projection
from octavo.engine.loading.checkpoint import ALL
from octavo.engine.loading.names import HEAD
from octavo.engine.loading.sharding import Axis, Fused, ShardedEmbedding, ShardedHead
from octavo.engine.loading.table import Binding, Header, Weight, WeightTable, check_stored
from octavo.kernels.collectives import Group
from octavo.kernels.interface import HeadNorm, Kernels, Linear, LinearSpec
from octavo.kernels.parameter import DenseParameter


@dataclass(frozen=True)
class LayerBuilder:
    """It reads no values: `load` fills the layers through `table`.

    So whatever a model derives from a weight must be a binding's transform. A `name` is a
    module's, without `.weight` or `.bias`, and `transposed` means stored as [in, out].
    """

    table: WeightTable
    checkpoint: Mapping[str, Header]  # empty for dummy weights
    kernels: Kernels
    dtype: torch.dtype
    device: torch.device
    group: Group

    def with_dtype(self, dtype: torch.dtype) -> Self:
        return replace(self, dtype=dtype)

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
        linear = self._fused_linear(outputs, inputs, bias=bias, transposed=transposed)
        sites = []
        start = 0
        for name, axis in outputs.items():
            shards = axis.shards(self.group)
            width = _total_length(shards)
            columns = slice(start, start + width)
            start += width
            site = LoraSite(inputs, axis.length, ALL, shards, columns, self.dtype, self.device)
            self.table.weights[f"{name}.weight"].lora_site = site
            sites.append(site)
        return Projection(self.kernels, linear, sites)

    def row_parallel(
        self, name: str, inputs: Axis, outputs: int, *, bias: bool = False, transposed: bool = False
    ) -> Projection:
        """The projection after a column-parallel one. Ranks divide its inputs, and sum results."""
        weight = self._declare_matrix(name, outputs, inputs.length, bias, transposed)
        columns = inputs.shard(self.group)
        adds_bias = bias and self.group.rank == 0  # or the sum would hold it once per rank
        linear = self._allocate_linear([name], outputs, _total_length([columns]), adds_bias)
        self._bind_matrix(name, linear, ALL, ALL, columns, transposed)

        site = LoraSite(inputs.length, outputs, columns, [ALL], ALL, self.dtype, self.device)
        weight.lora_site = site
        summed_over = self.group if self.group.size > 1 else None
        return Projection(self.kernels, linear, [site], summed_over)

    def replicated(self, name: str, outputs: int, inputs: int) -> Linear:
        """A small projection that every rank holds whole."""
        self._declare(f"{name}.weight", outputs, inputs)
        linear = self._allocate_linear([name], outputs, inputs, has_bias=False)
        self._bind_matrix(name, linear, ALL, ALL, ALL, transposed=False)
        return linear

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

    def vocabulary(
        self, name: str, count: int, size: int, *, tied: bool
    ) -> tuple[TokenEmbedding, Layer]:
        """The embedding and the output head. A stored head wins over a config that ties them."""
        if tied and HEAD not in self.checkpoint:
            linear = self._fused_linear({name: Axis(count)}, size)
            embed = self._over_all_tokens(linear.rows, count)
        else:
            linear = self._fused_linear({HEAD.removesuffix(".weight"): Axis(count)}, size)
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
        self, heads: Mapping[str, int], head_dim: int, eps: float, *, zero_centered: bool = False
    ) -> HeadNorm:
        """One RMSNorm for all the named ones. Each has a weight that its heads share."""
        num_heads = sum(self.local_heads(count) for count in heads.values())
        scales = self._empty(num_heads, head_dim, dtype=torch.float32)
        parameter = DenseParameter(scales, rounded_to=None if zero_centered else self.dtype)
        transform = _plus_one if zero_centered else None
        start = 0
        for name, count in heads.items():
            stop = start + self.local_heads(count)
            weight = self._declare(f"{name}.weight", head_dim)
            weight.bindings.append(Binding(parameter, slice(start, stop), transform=transform))
            start = stop
        return HeadNorm(scales, eps)

    def distance_bias(self, name: str, num_buckets: int, heads: int, buckets: Tensor) -> Tensor:
        """[local heads, distances], from a stored [buckets, heads] and each distance's bucket."""

        def by_distance(by_bucket: Tensor) -> Tensor:
            return by_bucket[buckets].T

        weight = self._declare(f"{name}.weight", num_buckets, heads)
        bias = self._empty(self.local_heads(heads), len(buckets), dtype=torch.float32)
        shard = (ALL, Axis(heads).shard(self.group))
        weight.bindings.append(Binding(DenseParameter(bias), shard=shard, transform=by_distance))
        return bias

    def _over_all_tokens(self, local_lookup: Layer, count: int) -> TokenEmbedding:
        if self.group.size == 1:
            return TokenEmbedding(local_lookup)
        local_tokens = Axis(count).local_units(self.group)
        return TokenEmbedding(ShardedEmbedding(local_lookup, local_tokens, self.group))

    def _fused_linear(
        self,
        outputs: Mapping[str, Axis | Fused],
        inputs: int,
        *,
        bias: bool = False,
        transposed: bool = False,
    ) -> Linear:
        """This rank's rows of each named projection, end to end."""
        width = 0
        for name, axis in outputs.items():
            self._declare_matrix(name, axis.length, inputs, bias, transposed)
            width += _total_length(axis.shards(self.group))
        linear = self._allocate_linear(outputs.keys(), width, inputs, bias)

        start = 0
        for name, axis in outputs.items():
            for rows in axis.shards(self.group):
                stop = start + rows.stop - rows.start
                self._bind_matrix(name, linear, slice(start, stop), rows, ALL, transposed)
                start = stop
        return linear

    def _allocate_linear(
        self, names: Iterable[str], outputs: int, inputs: int, has_bias: bool
    ) -> Linear:
        stored_dtype = self.dtype
        if self.checkpoint:
            dtypes = {self.checkpoint[f"{name}.weight"].dtype for name in names}
            stored_dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        spec = LinearSpec(outputs, inputs, has_bias, self.dtype, stored_dtype, self.device)
        return self.kernels.allocate_linear(spec)

    def _declare_matrix(
        self, name: str, outputs: int, inputs: int, bias: bool, transposed: bool
    ) -> Weight:
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        weight = self._declare(f"{name}.weight", *shape)
        if bias:
            self._declare(f"{name}.bias", outputs)
        return weight

    def _bind_matrix(
        self, name: str, linear: Linear, at: slice, rows: slice, columns: slice, transposed: bool
    ) -> None:
        """`rows` and `columns` index [out, in], however the weight is stored."""
        if transposed:
            binding = Binding(linear.weight, at, (columns, rows), torch.t)
        else:
            binding = Binding(linear.weight, at, (rows, columns))
        self.table.weights[f"{name}.weight"].bindings.append(binding)
        if linear.bias is not None:
            self.table.weights[f"{name}.bias"].bindings.append(Binding(linear.bias, at, (rows,)))

    def _vector(self, name: str, size: int) -> Tensor:
        weight = self._declare(name, size)
        vector = self._empty(size)
        weight.bindings.append(Binding(DenseParameter(vector)))
        return vector

    def _declare(self, name: str, *shape: int) -> Weight:
        # Checked before its storage is allocated, or a wrong config could look like lack of memory.
        if self.checkpoint:
            check_stored(name, shape, self.checkpoint)
        return self.table.weights.setdefault(name, Weight(shape))

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)


def _total_length(shards: list[slice]) -> int:
    return sum(shard.stop - shard.start for shard in shards)


def _plus_one(weight: Tensor) -> Tensor:
    """In float32, since a 16-bit sum would round small weights away."""
    return weight.float() + 1
