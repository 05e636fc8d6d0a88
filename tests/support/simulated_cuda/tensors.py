"""Tensors as they really are, behind the simulation."""

from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves

HOST = torch.device("cpu")


@contextmanager
def plain_torch():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def meta(tensor):
    """With the same strides."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def dense_meta(tensor, dtype=None):
    with plain_torch():
        return torch.empty_like(tensor, dtype=dtype, device="meta")
