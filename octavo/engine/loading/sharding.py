"""Tensor parallelism: which part of a layer a rank holds, and how the parts are put together."""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.engine.layers.batch import Layer
from octavo.kernels.collectives import Group
from octavo.kernels.interface import Linear


class Axis(NamedTuple):
    """The side of a weight that ranks divide: `units`, such as heads, which are never cut."""

    units: int
    unit_size: int = 1

    @property
    def length(self) -> int:
        return self.units * self.unit_size

    def local_units(self, group: Group) -> range:
        """With fewer units than ranks, as with KV heads, neighbouring ranks hold the same one."""
        start = self.units * group.rank // group.size
        stop = self.units * (group.rank + 1) // group.size
        return range(start, max(stop, start + 1))

    def shard(self, group: Group) -> slice:
        units = self.local_units(group)
        return slice(units.start * self.unit_size, units.stop * self.unit_size)

    def shards(self, group: Group) -> list[slice]:
        return [self.shard(group)]


class Fused(NamedTuple):
    """Several axes in one stored weight, such as queries, keys and values."""

    parts: list[Axis]
    interleaved: bool = False  # stored as q0 k0 v0 q1 k1 v1, not as q0 q1 k0 k1 v0 v1
    reverse: bool = False  # the product has the last part first

    @property
    def length(self) -> int:
        return sum(part.length for part in self.parts)

    def shards(self, group: Group) -> list[slice]:
        """This rank's rows of the first part, then of the second, however they are stored."""
        by_part = [self._shards_of(index, group) for index in range(len(self.parts))]
        return list(chain.from_iterable(reversed(by_part) if self.reverse else by_part))

    def _shards_of(self, index: int, group: Group) -> list[slice]:
        part = self.parts[index]
        if not self.interleaved:
            offset = sum(earlier.length for earlier in self.parts[:index])
            shard = part.shard(group)
            return [slice(offset + shard.start, offset + shard.stop)]
        sizes = [each.unit_size for each in self.parts]
        starts = (unit * sum(sizes) + sum(sizes[:index]) for unit in part.local_units(group))
        return [slice(start, start + part.unit_size) for start in starts]


@dataclass(frozen=True, slots=True)
class ShardedEmbedding:
    """Each rank looks up the tokens that it holds, and adds zeros for the others."""

    rows: Layer
    local_tokens: range
    group: Group

    def __call__(self, token_ids: Tensor) -> Tensor:
        local_ids = token_ids - self.local_tokens.start
        clamped = local_ids.clamp(0, len(self.local_tokens) - 1)
        is_local = local_ids == clamped
        return self.group.sum(self.rows(clamped).where(is_local[:, None], 0))


@dataclass(frozen=True, slots=True)
class ShardedHead:
    """Each rank computes its own tokens' logits, and gathers the others'."""

    linear: Linear
    vocab_size: int
    group: Group

    def __call__(self, hidden: Tensor) -> Tensor:
        size = self.group.size
        tokens = Axis(self.vocab_size)
        widths = [len(tokens.local_units(Group(rank, size))) for rank in range(size)]
        logits = self.linear.unrounded(hidden)
        padded = F.pad(logits, (0, max(widths) - logits.shape[1]))  # an all-gather needs one shape
        parts = self.group.gather(padded)
        trimmed = [part[:, :width] for part, width in zip(parts, widths, strict=True)]
        return torch.cat(trimmed, dim=1)
