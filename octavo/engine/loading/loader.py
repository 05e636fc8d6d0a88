"""Builds a model on one rank, and loads its first weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

import torch

from octavo.engine.loading.builder import LayerBuilder
from octavo.engine.loading.checkpoint import open_checkpoint
from octavo.engine.loading.dummy import dummy_weights
from octavo.engine.loading.table import WeightTable, load, read_headers
from octavo.kernels.collectives import Group
from octavo.kernels.interface import Kernels


class Loadable(Protocol):
    unneeded_weights: str  # a pattern for the names of stored tensors that the model skips


ModelT = TypeVar("ModelT", bound=Loadable)


def load_model(
    build_model: Callable[[LayerBuilder], ModelT],
    paths: list[Path] | None,
    kernels: Kernels,
    dtype: torch.dtype,
    device: torch.device,
    group: Group,
) -> tuple[ModelT, WeightTable]:
    """Without `paths`, the weights are random. Pass the table to `load` to replace them."""
    tensors = open_checkpoint(paths or [])
    table = WeightTable()
    builder = LayerBuilder(table, read_headers(tensors), kernels, dtype, device, group)
    model = build_model(builder)
    table.unneeded = model.unneeded_weights
    if paths is None:
        tensors = dummy_weights(table, dtype, device)
    load(table, tensors)
    return model, table
