"""Where each of a checkpoint's tensors goes, and the one function that puts them there."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.engine.adapters import projection_name
from octavo.engine.errors import ConfigError
from octavo.engine.layers.projection import LoraSite
from octavo.engine.loading.checkpoint import ALL, Shard, StoredTensor
from octavo.engine.loading.names import Naming
from octavo.engine.loading.ties import without_copies
from octavo.kernels.parameter import Parameter

Transform = Callable[[Tensor], Tensor]

_NAMES_SHOWN = 3


class Header(NamedTuple):
    """What is known of a stored tensor without reading it."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Binding(NamedTuple):
    """Loading runs `parameter.write(at, transform(stored[shard]))`."""

    parameter: Parameter
    at: slice = ALL  # for example, one projection's rows in a fused product
    shard: Shard = (ALL,)  # this rank's part of the stored tensor
    transform: Transform | None = None


@dataclass
class Weight:
    """One stored tensor. It has no bindings on a rank that holds no part of it."""

    shape: tuple[int, ...]  # whole, as stored
    bindings: list[Binding] = field(default_factory=list)
    lora_site: LoraSite | None = None


@dataclass
class WeightTable:
    """One rank's weights by standard name, in the order that the model declared them."""

    naming: Naming
    weights: dict[str, Weight] = field(default_factory=dict)

    def lora_sites(self) -> dict[str, LoraSite]:
        """By the names that adapters use."""
        return {
            projection_name(name.removesuffix(".weight")): weight.lora_site
            for name, weight in self.weights.items()
            if weight.lora_site is not None
        }


@torch.inference_mode()
def load(table: WeightTable, tensors: Mapping[str, StoredTensor]) -> None:
    """Overwrite every weight in place, reading only this rank's shards, one at a time.

    The names may be any that a trainer saves. If `check` refuses the tensors, nothing has been
    written. KV that was computed with the old weights is the caller's to drop.
    """
    tensors = without_copies(table.naming.renamed(tensors), table.naming, keep=table.weights)
    check(table, read_headers(tensors))
    for name, weight in table.weights.items():
        for binding in weight.bindings:
            _write(binding, tensors[name])


def read_headers(tensors: Mapping[str, StoredTensor]) -> dict[str, Header]:
    return {name: Header(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}


def check(table: WeightTable, headers: Mapping[str, Header]) -> None:
    """Raise `ConfigError` unless these are all of the table's weights, and nothing else."""
    for name, weight in table.weights.items():
        check_stored(name, weight.shape, headers)
        _check_precision(name, weight, headers[name].dtype)
    _check_no_extras(table, headers)


def check_stored(name: str, shape: tuple[int, ...], headers: Mapping[str, Header]) -> None:
    if name not in headers:
        raise ConfigError(f"the checkpoint lacks the weight {name}")
    found = headers[name]
    if found.shape != shape:
        raise ConfigError(f"the weight {name} has shape {found.shape}, but the config says {shape}")
    if not found.dtype.is_floating_point or found.dtype.itemsize < 2:
        raise ConfigError(f"the weight {name} is {found.dtype}; quantization is not supported")


def _check_precision(name: str, weight: Weight, dtype: torch.dtype) -> None:
    """Widening the storage instead would move it, and double its size."""
    for binding in weight.bindings:
        narrow = binding.parameter.narrowed_to
        if narrow is not None and dtype != narrow:
            raise ConfigError(
                f"the weight {name} is {dtype}, and would be rounded: it is held in {narrow}, like"
                " the checkpoint that the engine started with. Convert it, or start a new engine"
            )


def _check_no_extras(table: WeightTable, headers: Mapping[str, Header]) -> None:
    extras = sorted(headers.keys() - table.weights.keys())
    if not extras:
        return
    shown = ", ".join(extras[:_NAMES_SHOWN])
    if len(extras) > _NAMES_SHOWN:
        shown += f" and {len(extras) - _NAMES_SHOWN} more"
    raise ConfigError(f"the checkpoint has unexpected weights: {shown}")


def _write(binding: Binding, stored: StoredTensor) -> None:
    values = stored[binding.shard]
    if binding.transform is not None:
        values = binding.transform(values)
    binding.parameter.write(binding.at, values)
