"""Builds a model on one rank, and loads its first weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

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
from octavo.engine.loading.table import Headers, WeightTable, checked, load, read_headers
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


@dataclass(frozen=True)
class ModelFactory(Generic[ModelT]):
    """All that it takes to build one rank's model, at the start and again after sleep."""

    build_model: Callable[[LayerBuilder], ModelT]
    naming: Naming
    kernels: Kernels
    dtype: torch.dtype
    device: torch.device
    group: Group
    schemes: tuple[Scheme, ...] = ()
    quantization: Encoding | None = None
    expert_parallel: bool = False
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)  # they outlive each table

    def loaded(self, tensors: Mapping[str, StoredTensor] | None) -> tuple[ModelT, WeightTable]:
        """Without `tensors`, the weights are random. Pass the table to `load` to replace them."""
        headers = read_headers(tensors or {})
        if tensors is not None:
            # This finds whatever is wrong with the checkpoint, before any memory is taken.
            _, dry_table = self.without_memory(headers)
            checked(dry_table, tensors)
        model, table = self.empty(headers)
        load(table, tensors or dummy_weights(table, self.dtype, self.device))
        return model, table

    def empty(self, headers: Headers) -> tuple[ModelT, WeightTable]:
        """With storage that suits such a checkpoint. `headers` is empty for dummy weights."""
        table = WeightTable(self.naming, self.schemes, headers, self.buffers)
        builder = LayerBuilder(
            table,
            self.kernels,
            self.dtype,
            self.device,
            self.group,
            self.quantization,
            self.expert_parallel,
        )
        return self.build_model(builder), table

    def without_memory(self, headers: Headers) -> tuple[ModelT, WeightTable]:
        """The model cannot run, but its table can check a checkpoint."""
        return replace(self, kernels=ReferenceKernels(), device=_META).empty(headers)
