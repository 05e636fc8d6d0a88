"""Where each of a checkpoint's tensors goes, and the one function that puts them there."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.engine.adapters import projection_name
from octavo.engine.errors import ConfigError
from octavo.engine.layers.projection import LoraSite
from octavo.engine.loading.checkpoint import ALL, Shard, StoredTensor
from octavo.engine.loading.formats.quantized import QuantizedTensor, StoredPacking
from octavo.engine.loading.formats.schemes import Scheme
from octavo.engine.loading.names import Naming
from octavo.engine.loading.standard import standard_tensors
from octavo.engine.loading.ties import without_copies
from octavo.engine.loading.views import read_whole
from octavo.kernels.packing import Encoding, PackedParameter
from octavo.kernels.parameter import Parameter

Transform = Callable[[Any], Any]  # of a tensor, or of `Packed` rows

_NAMES_SHOWN = 3


class Header(NamedTuple):
    """What is known of a stored tensor without reading it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    packing: StoredPacking | None = None


Headers = Mapping[str, Header]


class Binding(NamedTuple):
    """Loading runs `parameter.write(at, transform(stored[shard]))`."""

    parameter: Parameter[Any]
    at: slice = ALL  # for example, one projection's rows in a fused product
    shard: Shard = (ALL,)  # this rank's part of the stored tensor
    transform: Transform | None = None


@dataclass
class Weight:
    """One stored tensor. It has no bindings on a rank that holds no part of it."""

    shape: tuple[int, ...]  # whole, as stored
    bindings: list[Binding] = field(default_factory=list)
    lora_site: LoraSite | None = None
    packing: StoredPacking | None = None  # if set, its bindings take `Packed` rows of this kind


@dataclass
class WeightTable:
    """One rank's weights by standard name, in the order that the model declared them."""

    naming: Naming
    schemes: tuple[Scheme, ...] = ()  # by which its checkpoints are quantized
    headers: Headers = field(default_factory=dict)  # of the checkpoint that it was laid out for
    buffers: dict[str, Tensor] = field(default_factory=dict)  # as last written
    weights: dict[str, Weight] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)  # beginnings of names that may be stored too

    def declare(self, name: str, shape: tuple[int, ...]) -> Weight:
        if self.headers:  # dummy weights have none
            _check_stored(name, shape, self.headers)
        return self.weights.setdefault(name, Weight(shape))

    def encodings(self) -> set[Encoding]:
        """Of the weights that are held packed."""
        packed = (each for each in self._parameters() if isinstance(each, PackedParameter))
        return {each.packing.encoding for each in packed}

    def storage(self) -> list[Tensor]:
        """All that `load` writes to, in an order that depends only on the layout."""
        return [tensor for parameter in self._parameters() for tensor in parameter.storage]

    def count_parameters(self) -> int:
        """Of the whole model, as in a `state_dict`: a tied weight counts under each name."""
        shapes = [weight.shape for weight in self.weights.values()]
        num_copies = len(set(self.naming.tied) - self.weights.keys())
        shapes += [self.weights[self.naming.embedding].shape] * num_copies
        return sum(map(math.prod, shapes))

    def lora_sites(self) -> dict[str, LoraSite]:
        """By the names that adapters use."""
        return {
            projection_name(name.removesuffix(".weight")): weight.lora_site
            for name, weight in self.weights.items()
            if weight.lora_site is not None
        }

    def _parameters(self) -> list[Parameter[Any]]:
        """Each once, though several weights may share it."""
        bindings = (each for weight in self.weights.values() for each in weight.bindings)
        return list({id(each.parameter): each.parameter for each in bindings}.values())


def load(table: WeightTable, tensors: Mapping[str, StoredTensor]) -> None:
    """The names may be any that a trainer saves. If the tensors are refused, nothing is written."""
    write(table, checked(table, tensors))


@torch.inference_mode()
def write(table: WeightTable, tensors: dict[str, StoredTensor]) -> None:
    """Overwrite every weight in place, reading only this rank's shards, one at a time.

    It empties `tensors`, which `checked` has made. KV of the old weights is the caller's to drop.
    """
    if would_round(table, tensors):
        raise ConfigError("the weights would be rounded: their storage is for another 16-bit type")
    for name, weight in table.weights.items():
        stored = tensors.pop(name)
        if name.endswith(table.naming.buffers):
            kept = table.buffers.setdefault(name, torch.empty(weight.shape, dtype=torch.float32))
            kept.copy_(read_whole(stored))
        for binding in weight.bindings:
            _write(binding, weight, stored)


def would_round(table: WeightTable, tensors: Mapping[str, StoredTensor]) -> bool:
    """Beyond what the model's dtype asks for, because a weight is held in its checkpoint's type."""
    return any(
        binding.parameter.narrowed_to not in (None, tensors[name].dtype)
        for name, weight in table.weights.items()
        for binding in weight.bindings
    )


def checked(table: WeightTable, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """In standard form. Raises `ConfigError` unless they are the table's weights, and no others."""
    standard = {**table.buffers, **standard_tensors(tensors, table.naming, table.schemes)}
    standard = without_copies(standard, table.naming, keep=table.weights)
    headers = read_headers(standard)
    for name, weight in table.weights.items():
        _check_stored(name, weight.shape, headers)
        _check_packing(name, weight, headers[name])
    _check_no_extras(table, standard)
    return standard


def read_headers(tensors: Mapping[str, StoredTensor]) -> dict[str, Header]:
    headers = {}
    for name, tensor in tensors.items():
        packing = tensor.packing if isinstance(tensor, QuantizedTensor) else None
        headers[name] = Header(tuple(tensor.shape), tensor.dtype, packing)
    return headers


def _check_stored(name: str, shape: tuple[int, ...], headers: Headers) -> None:
    if name not in headers:
        raise ConfigError(f"the checkpoint lacks the weight {name}")
    found = headers[name]
    if found.shape != shape:
        raise ConfigError(f"the weight {name} has shape {found.shape}, but the config says {shape}")
    if not found.dtype.is_floating_point or found.dtype.itemsize < 2:
        raise ConfigError(f"the weight {name} is {found.dtype}, but has no quantization scales")


def _check_packing(name: str, weight: Weight, header: Header) -> None:
    if weight.packing not in (None, header.packing):
        raise ConfigError(
            f"the weight {name} is not quantized like the one that the engine started with"
        )


def _check_no_extras(table: WeightTable, tensors: Mapping[str, StoredTensor]) -> None:
    def is_placeholder(name: str) -> bool:
        """AutoGPTQ gives every quantized module a bias, of zeros if the model has none."""
        is_bias = name.removesuffix("bias") + "weight" in table.weights
        return bool(table.schemes) and is_bias and not read_whole(tensors[name]).any()

    unread = tuple(table.unread)
    others = tensors.keys() - table.weights.keys()
    extras = sorted(
        name for name in others if not (name.startswith(unread) or is_placeholder(name))
    )
    if not extras:
        return
    shown = ", ".join(extras[:_NAMES_SHOWN])
    if len(extras) > _NAMES_SHOWN:
        shown += f" and {len(extras) - _NAMES_SHOWN} more"
    if extras[0] in table.naming.tied:
        shown += f". It is tied to {table.naming.embedding}, so it must equal that"
    raise ConfigError(f"the checkpoint has unexpected weights: {shown}")


def _write(binding: Binding, weight: Weight, stored: StoredTensor) -> None:
    values: Any
    if weight.packing is None:
        values = stored[binding.shard]
    else:
        assert isinstance(stored, QuantizedTensor)
        values = stored.packed(binding.shard)
    if binding.transform is not None:
        values = binding.transform(values)
    binding.parameter.write(binding.at, values)
