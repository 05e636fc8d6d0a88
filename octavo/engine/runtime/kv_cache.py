"""The KV tensors of one rank, and which layer uses which."""

import numpy as np
import torch

from octavo.engine.cache_groups import CacheGroup, count_tensors, pool_size
from octavo.engine.layers.batch import LayerCache
from octavo.engine.runtime.transfer import upload
from octavo.engine.step import NULL_BLOCK
from octavo.kernels.interface import CacheShape, Kernels, KVCache


def allocate_tensors(
    kernels: Kernels,
    groups: list[CacheGroup],
    num_kv_blocks: int,
    shape: CacheShape,
    dtype: torch.dtype,
    device: torch.device,
) -> list[KVCache]:
    num_blocks = pool_size(groups, num_kv_blocks) + 1  # and the null block
    caches = []
    for _ in range(count_tensors(groups)):
        cache = kernels.allocate_cache(num_blocks, shape, dtype, device)
        cache.keys[NULL_BLOCK] = 0
        cache.values[NULL_BLOCK] = 0
        caches.append(cache)
    return caches


def assign_layers(groups: list[CacheGroup], caches: list[KVCache]) -> list[LayerCache]:
    """For each decoder layer in order. The i-th layer of every group uses the i-th tensor."""
    own: dict[int, LayerCache] = {}
    cross: dict[int, LayerCache] = {}
    for index, group in enumerate(groups):
        places = cross if group.kind == "encoder" else own
        for layer, cache in zip(group.layers, caches, strict=False):
            places[layer] = LayerCache(cache, index)
    return [LayerCache(own[layer].kv, own[layer].group, cross.get(layer)) for layer in sorted(own)]


def copy_blocks(caches: list[KVCache], copies: dict[int, int]) -> None:
    """`copies` maps targets to sources."""
    targets, sources = upload(np.array(list(copies.items())).T, caches[0].keys.device)
    for cache in caches:
        cache.keys[targets] = cache.keys[sources]
        cache.values[targets] = cache.values[sources]
