"""Tensor parallelism: which part of a layer a rank holds, and how the parts are put together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.engine.errors import ConfigError
from octavo.kernels.collectives import Group
from octavo.kernels.interface import Linear


class Axis(NamedTuple):
    """The side of a weight that ranks divide: `units`, such as heads, which are never cut."""

    units: int
    unit_size: int = 1

    @property
    def length(self) -> int:
        return self.units * self.unit_size

    def share(self, group: Group) -> range:
        """A rank's units. With fewer units than ranks, as with KV heads, neighbours share one."""
        first = self.units * group.rank // group.size
        return range(first, max(self.units * (group.rank + 1) // group.size, first + 1))

    def slices(self, group: Group) -> list[slice]:
        share = self.share(group)
        return [slice(share.start * self.unit_size, share.stop * self.unit_size)]


class Fused(NamedTuple):
    """Several axes in one stored weight, such as queries, keys and values."""

    parts: list[Axis]
    interleaved: bool = False  # stored unit by unit, not part by part

    @property
    def length(self) -> int:
        return sum(part.length for part in self.parts)

    def slices(self, group: Group) -> list[slice]:
        """Part by part, however they are stored."""
        slices, offset = [], 0
        for index, part in enumerate(self.parts):
            if self.interleaved:
                starts = (
                    (unit * len(self.parts) + index) * part.unit_size for unit in part.share(group)
                )
                slices += [slice(start, start + part.unit_size) for start in starts]
            else:
                slices += [
                    slice(offset + own.start, offset + own.stop) for own in part.slices(group)
                ]
            offset += part.length
        return slices


def check_divisible(config: Any, size: int) -> None:
    """`config` is transformers' config."""
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", heads)
    sizes = [n for n in range(1, heads + 1) if heads % n == 0 and 0 in (kv_heads % n, n % kv_heads)]
    if size not in sizes:
        raise ConfigError(
            f"tensor_parallel_size is {size}, but this model's {heads} heads and {kv_heads} KV"
            f" heads divide only among {', '.join(map(str, sizes))} ranks"
        )


@dataclass(frozen=True, slots=True)
class ShardedEmbedding:
    rows: Callable[[Tensor], Tensor]
    share: range
    group: Group

    def __call__(self, token_ids: Tensor) -> Tensor:
        own = token_ids - self.share.start
        held = own.clamp(0, len(self.share) - 1)
        return self.group.sum(self.rows(held).where((own == held)[:, None], 0))


@dataclass(frozen=True, slots=True)
class ShardedHead:
    part: Linear
    vocab_size: int
    group: Group

    def __call__(self, hidden: Tensor) -> Tensor:
        size = self.group.size
        widths = [len(Axis(self.vocab_size).share(Group(rank, size))) for rank in range(size)]
        own = self.part.unrounded(hidden)
        parts = self.group.gather(F.pad(own, (0, max(widths) - own.shape[1])))
        return torch.cat([part[:, :n] for part, n in zip(parts, widths, strict=True)], dim=1)
