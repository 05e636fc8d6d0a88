"""Cache groups: layers that keep the same positions, and so can share one block table.

All groups draw on one pool of block ids. With `n` layers in the largest group there are `n` KV
tensors, and the i-th layer of every group uses the i-th. So a block has the same size whichever
group holds it, and the pool is one byte budget. A group with fewer layers wastes the difference.
Where layers differ in size, a tensor holds one of the largest, or several smaller ones.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

CacheKind = Literal["full", "window", "encoder"]

# Every group costs a block table per sequence, so a little padding is better than many groups.
_MAX_PADDING = 0.1


@dataclass(frozen=True, slots=True)
class CacheGroup:
    kind: CacheKind
    layers: list[int]  # of the decoder; an encoder group holds the KV of their cross-attention
    window: int = 0
    per_tensor: int = 1  # of its layers

    @property
    def num_tensors(self) -> int:
        return math.ceil(len(self.layers) / self.per_tensor)


def count_tensors(groups: Iterable[CacheGroup]) -> int:
    return max(group.num_tensors for group in groups)


def count_decoder_tensors(groups: Iterable[CacheGroup]) -> int:
    """If no two groups shared any."""
    return sum(group.num_tensors for group in groups if group.kind != "encoder")


def pool_size(groups: list[CacheGroup], num_kv_blocks: int) -> int:
    """The blocks that fit in the memory of `num_kv_blocks`, which counts blocks of all layers."""
    return num_kv_blocks * count_decoder_tensors(groups) // count_tensors(groups)


def max_window_blocks(window: int, token_budget: int, block_size: int) -> int:
    """The most blocks that one span can touch, wherever in a block it starts."""
    positions = window - 1 + token_budget
    return 1 + math.ceil((positions - 1) / block_size)


def split_groups(
    declared: list[CacheGroup], num_kv_blocks: int, block_size: int, token_budget: int
) -> list[CacheGroup]:
    """Cut a model's groups, one per kind, into as few as possible of about equal size.

    Padding must not cost a request its place: a sequence of `num_kv_blocks` blocks still fits.
    """

    def blocks_at_most(group: CacheGroup) -> int:
        if group.kind != "window":
            return num_kv_blocks
        return min(num_kv_blocks, max_window_blocks(group.window, token_budget, block_size))

    for size in range(count_tensors(declared), 1, -1):
        groups = _split(declared, size)
        padding = max(_padding_share(group.num_tensors, size) for group in declared)
        longest_fits = sum(map(blocks_at_most, groups)) <= pool_size(groups, num_kv_blocks)
        if padding == 0 or (padding <= _MAX_PADDING and longest_fits):
            return groups
    return _split(declared, 1)


def _padding_share(num_tensors: int, size: int) -> float:
    padded = math.ceil(num_tensors / size) * size
    return (padded - num_tensors) / num_tensors


def _split(groups: list[CacheGroup], size: int) -> list[CacheGroup]:
    return [
        replace(group, layers=group.layers[first : first + size * group.per_tensor])
        for group in groups
        for first in range(0, len(group.layers), size * group.per_tensor)
    ]
