"""Builds a model on one rank, and loads its first weights."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import torch

from octavo.engine.errors import ConfigError
from octavo.engine.loading.builder import LayerBuilder
from octavo.engine.loading.checkpoint import StoredTensor, open_checkpoint
from octavo.engine.loading.dummy import dummy_weights
from octavo.engine.loading.formats.schemes import Scheme
from octavo.engine.loading.merge import merge_adapter
from octavo.engine.loading.names import Naming
from octavo.engine.loading.source import ModelSource
from octavo.engine.loading.standard import standard_tensors
from octavo.engine.loading.table import WeightTable, checked, load, read_headers
from octavo.engine.loading.ties import without_copies
from octavo.kernels.collectives import Group
from octavo.kernels.interface import Kernels
from octavo.kernels.packing import Encoding
from octavo.kernels.reference.backend import ReferenceKernels

ModelT = TypeVar("ModelT")

_META = torch.device("meta")


def open_weights(
    source: ModelSource, naming: Naming, schemes: tuple[Scheme, ...] = ()
) -> dict[str, StoredTensor]:
    """In standard form, with the adapter merged in if there is one."""
    tensors = standard_tensors(open_checkpoint(source.base.weights()), naming, schemes)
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
    *,
    schemes: tuple[Scheme, ...] = (),
    quantization: Encoding | None = None,
    expert_parallel: bool = False,
) -> tuple[ModelT, WeightTable]:
    """Without `tensors`, the weights are random. Pass the table to `load` to replace them."""
    table = WeightTable(naming, schemes)
    headers = read_headers(tensors or {})
    builder = LayerBuilder(
        table, headers, kernels, dtype, device, group, quantization, expert_parallel
    )
    if tensors is not None:
        # A dry run finds whatever is wrong with the checkpoint, before any memory is taken.
        dry_table = WeightTable(naming, schemes)
        build_model(replace(builder, table=dry_table, kernels=ReferenceKernels(), device=_META))
        checked(dry_table, tensors)
    model = build_model(builder)
    load(table, tensors or dummy_weights(table, dtype, device))
    return model, table
