"""Tied weights, which a checkpoint may store under any of their names, or under several."""

from collections.abc import Container, Mapping

import torch
from torch import Tensor

from octavo.engine.loading.checkpoint import StoredTensor
from octavo.engine.loading.names import Naming

_ROWS_PER_COMPARISON = 4096


def with_ties(tensors: Mapping[str, StoredTensor], naming: Naming) -> dict[str, StoredTensor]:
    """Every tied name is present, and those with equal values are one object.

    As in transformers, a stored weight that differs wins over a config that ties it.
    """
    tensors = dict(tensors)
    names = (naming.embedding, *naming.tied)
    shared = next((tensors[name] for name in names if name in tensors), None)
    if shared is None:
        return tensors
    for name in names:
        if name not in tensors or _are_equal(tensors[name], shared):
            tensors[name] = shared
    return tensors


def without_copies(
    tensors: Mapping[str, StoredTensor], naming: Naming, keep: Container[str] = ()
) -> dict[str, StoredTensor]:
    """The embedding under its own name, and under those of its tied names that are in `keep`."""
    tensors = with_ties(tensors, naming)
    embedding = tensors.get(naming.embedding)
    copies = {name for name in naming.tied if name not in keep and tensors.get(name) is embedding}
    return {name: tensor for name, tensor in tensors.items() if name not in copies}


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    if first is second:
        return True
    if len(first.shape) != 2 or first.shape != second.shape or first.dtype != second.dtype:
        return False
    if isinstance(first, Tensor) and isinstance(second, Tensor) and first.is_set_to(second):
        return True  # as in a `state_dict`
    for start in range(0, first.shape[0], _ROWS_PER_COMPARISON):
        rows = (slice(start, start + _ROWS_PER_COMPARISON),)
        if not torch.equal(first[rows], second[rows]):
            return False
    return True
