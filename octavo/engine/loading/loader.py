"""Builds a model on one rank, and loads its first weights."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from octavo.engine.errors import ConfigError
from octavo.engine.loading.builder import LayerBuilder
from octavo.engine.loading.checkpoint import StoredTensor, open_checkpoint
from octavo.engine.loading.dummy import dummy_weights
from octavo.engine.loading.merge import merge_adapter
from octavo.engine.loading.names import Naming
from octavo.engine.loading.source import ModelSource
from octavo.engine.loading.table import WeightTable, load, read_headers
from octavo.engine.loading.ties import without_copies
from octavo.kernels.collectives import Group
from octavo.kernels.interface import Kernels

ModelT = TypeVar("ModelT")


def open_weights(source: ModelSource, naming: Naming) -> dict[str, StoredTensor]:
    """By their standard names, with the adapter merged in if there is one."""
    tensors = naming.renamed(open_checkpoint(source.base.weights()))
    if source.adapter_config is not None:
        adapter = open_checkpoint(source.adapter_weights())
        tensors = merge_adapter(tensors, adapter, source.adapter_config, naming)
    if not tensors:
        raise ConfigError(f"the checkpoint of {source.base.model!r} holds no weights of the model")
    return without_copies(tensors, naming)


def load_model(
    build_model: Callable[[LayerBuilder], ModelT],
    tensors: Mapping[str, StoredTensor] | None,
    naming: Naming,
    kernels: Kernels,
    dtype: torch.dtype,
    device: torch.device,
    group: Group,
) -> tuple[ModelT, WeightTable]:
    """Without `tensors`, the weights are random. Pass the table to `load` to replace them."""
    table = WeightTable(naming)
    builder = LayerBuilder(table, read_headers(tensors or {}), kernels, dtype, device, group)
    model = build_model(builder)
    load(table, tensors or dummy_weights(table, dtype, device))
    return model, table
