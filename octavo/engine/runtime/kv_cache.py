"""The KV tensors and recurrent states of one rank, and which layer uses which."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.engine.cache_groups import CacheGroup, count_decoder_tensors, count_tensors, pool_size
from octavo.engine.layers.attention import BorrowingAttention, SelfAttention
from octavo.engine.layers.batch import LayerCache, PagedCache
from octavo.engine.layers.blocks import Block
from octavo.engine.layers.delta_net import GatedDeltaNet
from octavo.engine.runtime.transfer import upload
from octavo.engine.step import NULL_BLOCK
from octavo.kernels.interface import CacheShape, Kernels, KVCache
from octavo.kernels.recurrence import StateShape

_META = torch.device("meta")
_FEWEST_STATES = 4
_STATES_PER_BLOCK = 4  # at most, since every running sequence takes a block too
_MOST_SNAPSHOTS = 512  # beyond two states for each row, memory is better spent on KV


class Pages(NamedTuple):
    """KV memory that the i-th layers of all cache groups share. Both are [blocks, size]."""

    keys: Tensor
    values: Tensor


class CacheLayout:
    """What a decoder's layers keep between steps. It holds no memory itself."""

    def __init__(
        self,
        kernels: Kernels,
        blocks: list[Block],
        usual_shape: CacheShape,
        dtype: torch.dtype,
        *,
        max_length: int,
        num_rows: int,
        has_state_per_row: bool,
    ) -> None:
        self.kv_shapes: dict[int, CacheShape] = {}  # all three by layer
        self.state_shapes: dict[int, StateShape] = {}
        self._lenders: dict[int, int] = {}
        self._kernels = kernels
        self._dtype = dtype
        self._most_states = 2 * num_rows + _MOST_SNAPSHOTS
        self._fewest_states = _FEWEST_STATES + (3 * num_rows // 2 if has_state_per_row else 0)

        kinds: dict[tuple[int, CacheShape], list[int]] = {}
        for layer, block in enumerate(blocks):
            match block.attention:
                case GatedDeltaNet(shape=state_shape):
                    self.state_shapes[layer] = state_shape
                case BorrowingAttention(lender=lender):
                    self._lenders[layer] = lender
                case SelfAttention(spec=spec) if layer and not spec.causal:
                    self._lenders[layer] = 0  # an encoder's KV is scratch, dead after its layer
                case SelfAttention(spec=spec, kv_shape=own):
                    shape = usual_shape if own is None else CacheShape(usual_shape.block_size, *own)
                    window = spec.window if spec.window < max_length else 0  # or it hides nothing
                    self.kv_shapes[layer] = shape
                    kinds.setdefault((window, shape), []).append(layer)

        # Each backend lays out a block in its own way.
        self._samples = {
            shape: kernels.allocate_cache(1, shape, dtype, _META) for _, shape in kinds
        }
        self._key_size = max(sample.keys.numel() for sample in self._samples.values())
        self._value_size = max(sample.values.numel() for sample in self._samples.values())
        self.groups = [  # one for each kind of attention; a full one comes first
            CacheGroup("window" if window else "full", layers, window, self._per_tensor(shape))
            for (window, shape), layers in sorted(kinds.items(), key=lambda kind: kind[0][0])
        ]
        cross_layers = [layer for layer, block in enumerate(blocks) if block.cross is not None]
        if cross_layers:
            self.groups.append(CacheGroup("encoder", cross_layers))

        # Of all layers together.
        tensor_bytes = (self._key_size + self._value_size) * dtype.itemsize
        self.block_bytes = count_decoder_tensors(self.groups) * tensor_bytes
        states = [kernels.allocate_states(1, shape, _META) for shape in self.state_shapes.values()]
        self.state_bytes = sum(each.histories.nbytes + each.matrices.nbytes for each in states)

    def count_states(self, num_kv_blocks: int) -> int:
        """They get as much memory as the blocks have."""
        if not self.state_bytes:
            return 0
        affordable = min(num_kv_blocks * self.block_bytes // self.state_bytes, self._most_states)
        usable = _STATES_PER_BLOCK * num_kv_blocks
        return max(affordable, min(self._fewest_states, usable))

    def count_bytes(self, num_kv_blocks: int) -> int:
        """With the null block and the null state."""
        num_states = self.count_states(num_kv_blocks)
        return (num_kv_blocks + 1) * self.block_bytes + (num_states + 1) * self.state_bytes

    def allocate(
        self, groups: list[CacheGroup], num_kv_blocks: int, device: torch.device
    ) -> tuple[list[Pages], list[LayerCache]]:
        """The KV tensors, and what each layer gets."""
        num_blocks = pool_size(groups, num_kv_blocks) + 1
        tensors = [self._allocate_tensor(num_blocks, device) for _ in range(count_tensors(groups))]

        own: dict[int, PagedCache] = {}
        cross: dict[int, PagedCache] = {}
        for index, group in enumerate(groups):
            places = cross if group.kind == "encoder" else own
            for number, layer in enumerate(group.layers):
                tensor, part = divmod(number, group.per_tensor)
                places[layer] = PagedCache(self._part(tensors[tensor], part, layer), index)

        caches: dict[int, LayerCache] = {}
        for layer, cache in own.items():
            caches[layer] = PagedCache(cache.kv, cache.group, cross.get(layer))
        for layer, lender in self._lenders.items():
            caches[layer] = caches[lender]
        num_slots = self.count_states(num_kv_blocks) + 1
        for layer, shape in self.state_shapes.items():
            caches[layer] = self._kernels.allocate_states(num_slots, shape, device)
        return tensors, [caches[layer] for layer in sorted(caches)]

    def _per_tensor(self, shape: CacheShape) -> int:
        sample = self._samples[shape]
        return min(self._key_size // sample.keys.numel(), self._value_size // sample.values.numel())

    def _allocate_tensor(self, num_blocks: int, device: torch.device) -> Pages:
        keys = self._kernels.empty((num_blocks, self._key_size), self._dtype, device)
        values = self._kernels.empty((num_blocks, self._value_size), self._dtype, device)
        keys[NULL_BLOCK] = 0
        values[NULL_BLOCK] = 0
        return Pages(keys, values)

    def _part(self, tensor: Pages, part: int, layer: int) -> KVCache:
        sample = self._samples[self.kv_shapes[layer]]

        def view(flat: Tensor, size: torch.Size) -> Tensor:
            return flat.narrow(1, part * math.prod(size), math.prod(size)).unflatten(1, size[1:])

        keys = view(tensor.keys, sample.keys.shape)
        return KVCache(keys, view(tensor.values, sample.values.shape), sample.shape)


def copy_blocks(tensors: list[Pages], copies: dict[int, int]) -> None:
    """`copies` maps targets to sources."""
    targets, sources = upload(np.array(list(copies.items())).T, tensors[0].keys.device)
    for tensor in tensors:
        tensor.keys[targets] = tensor.keys[sources]
        tensor.values[targets] = tensor.values[sources]
