"""One rank's memory of the host tier, and the copies to and from it."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor

from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError
from octavo.engine.layers.batch import LayerCache
from octavo.engine.runtime.kv_cache import Pages
from octavo.engine.runtime.transfer import upload
from octavo.engine.step import HostCopies, StepPlan
from octavo.kernels.collectives import Group
from octavo.kernels.host_memory import free_host_memory
from octavo.kernels.recurrence import RecurrentState

_CHUNK_BYTES = 2**28  # torch rounds every pinned allocation up to a power of two
_STAGING_BYTES = 2**26  # on the device, out of the memory budget's headroom


class HostCaches:
    """`num_bytes` for KV blocks. If the model has recurrent states, they get half of it."""

    def __init__(self, num_bytes: int = 0) -> None:
        self._num_bytes = num_bytes
        self._blocks: _HostCache | None = None
        self._states: _HostCache | None = None

    @classmethod
    def for_rank(cls, config: EngineConfig, group: Group) -> Self:
        num_bytes = math.ceil((config.kv_offloading_size or 0) * 2**30 / group.size)
        # A CPU's pages come when they are first written, so nothing else would refuse in time.
        needed = num_bytes * group.local_size
        if needed and needed > free_host_memory():
            raise ConfigError(
                f"kv_offloading_size needs {needed / 2**30:.1f} GiB on this machine,"
                f" but {free_host_memory() / 2**30:.1f} GiB are free"
            )
        return cls(num_bytes)

    @property
    def num_blocks(self) -> int:
        return 0 if self._blocks is None else self._blocks.num_blocks

    @property
    def num_states(self) -> int:
        return 0 if self._states is None else self._states.num_blocks

    def allocate(self, pages: list[Pages], layers: list[LayerCache]) -> None:
        if not self._num_bytes:
            return
        states = [layer for layer in layers if isinstance(layer, RecurrentState)]
        num_bytes = self._num_bytes // 2 if states else self._num_bytes
        self._blocks = _HostCache(list(chain(*pages)), num_bytes)
        if states:
            tensors = [part for state in states for part in (state.histories, state.matrices)]
            self._states = _HostCache(tensors, num_bytes)

    def free(self) -> None:
        self._blocks = None
        self._states = None

    def store(self, plan: StepPlan) -> None:
        for cache, copies in self._copies(plan):
            cache.store(copies.stores)

    def load(self, plan: StepPlan) -> None:
        for cache, copies in self._copies(plan):
            cache.load(copies.loads)

    def _copies(self, plan: StepPlan) -> Iterator[tuple["_HostCache", HostCopies]]:
        if self._blocks is not None and plan.host_blocks is not None:
            yield self._blocks, plan.host_blocks
        if self._states is not None and plan.host_states is not None:
            yield self._states, plan.host_states


class _HostCache:
    """Holds blocks of `tensors`, whose axis 0 is the block: KV pages, or recurrent states.

    Here a block's parts lie end to end, so that it crosses the bus in one copy. Copies are on the
    step's own stream, which orders them, and the host never waits for one.
    """

    def __init__(self, tensors: list[Tensor], num_bytes: int) -> None:
        self._tensors = [_as_rows(tensor) for tensor in tensors]
        self._widths = [tensor.shape[1] for tensor in self._tensors]
        self._device = tensors[0].device
        self._dtype = self._tensors[0].dtype
        width = sum(self._widths)
        block_bytes = width * self._dtype.itemsize
        self.num_blocks = num_bytes // block_bytes
        if not self.num_blocks:
            raise ConfigError(
                f"kv_offloading_size is too small: it leaves {num_bytes:,} bytes for entries"
                f" of {block_bytes:,}"
            )
        self._per_batch = max(_STAGING_BYTES // block_bytes, 1)
        self._per_chunk = max(_CHUNK_BYTES // block_bytes, 1)
        self._chunks = []
        for first in range(0, self.num_blocks, self._per_chunk):
            size = (min(self._per_chunk, self.num_blocks - first), width)
            is_pinned = self._device.type == "cuda"
            self._chunks.append(torch.empty(size, dtype=self._dtype, pin_memory=is_pinned))

    def store(self, copies: dict[int, int]) -> None:
        """`copies` maps blocks here to their sources on the device."""
        for targets, sources in self._batches(copies):
            indices = upload(sources, self._device)
            parts = [tensor.index_select(0, indices) for tensor in self._tensors]
            staged = torch.cat(parts, dim=1)  # [blocks, width]
            for target, block in zip(targets.tolist(), staged, strict=True):
                self._block(target).copy_(block, non_blocking=True)

    def load(self, copies: dict[int, int]) -> None:
        """`copies` maps blocks of the device to their sources here."""
        for targets, sources in self._batches(copies):
            size = (len(sources), sum(self._widths))
            staged = torch.empty(size, dtype=self._dtype, device=self._device)
            for source, block in zip(sources.tolist(), staged, strict=True):
                block.copy_(self._block(source), non_blocking=True)
            indices = upload(targets, self._device)
            for tensor, part in zip(self._tensors, staged.split(self._widths, dim=1), strict=True):
                tensor[indices] = part

    def _batches(self, copies: dict[int, int]) -> Iterator[np.ndarray]:
        """Each is [2, blocks]: targets, and sources."""
        pairs = np.array(list(copies.items()))
        for first in range(0, len(pairs), self._per_batch):
            yield pairs[first : first + self._per_batch].T

    def _block(self, block: int) -> Tensor:
        chunk, index = divmod(block - 1, self._per_chunk)  # the null block takes no memory
        return self._chunks[chunk][index]


def _as_rows(tensor: Tensor) -> Tensor:
    rows = tensor.view(len(tensor), -1)
    return rows.view(torch.uint8) if rows.dtype.itemsize == 1 else rows  # fp8 has few operations
