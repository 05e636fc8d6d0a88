"""A base checkpoint with a PEFT adapter merged in, as one more set of stored tensors.

Merged weights are float32, and are computed a shard at a time, as they are read.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo.engine.errors import ConfigError
from octavo.engine.loading import adapter_format
from octavo.engine.loading.checkpoint import ALL, Shard, StoredTensor
from octavo.engine.loading.names import Naming, is_other_head, is_vision
from octavo.engine.loading.ties import with_ties
from octavo.engine.loading.views import bounded

# A module's name, and a part of the update to it. Any other tensor replaces one of the base's.
_UPDATE = re.compile(
    r"(.+?)(?:\.base_layer|\.token_adapter)*"
    r"\.(lora_(?:embedding_)?[AB]|lora_B\.bias|lora_magnitude_vector|trainable_tokens_delta)"
    r"(?:\.weight)?"
)
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save|original_module)\b")
_TOKEN_ROWS = "trainable_tokens_delta"  # despite its name, the rows themselves


@dataclass(frozen=True, slots=True)
class ComputedTensor:
    """Implements `StoredTensor` for a matrix."""

    shape: tuple[int, ...]
    compute: Callable[[slice, slice], Tensor]  # takes rows and columns
    dtype: torch.dtype = torch.float32

    def __getitem__(self, shard: Shard) -> Tensor:
        rows, columns = bounded(shard, self.shape)
        return self.compute(rows, columns)


def merge_adapter(
    base: Mapping[str, StoredTensor],
    adapter: Mapping[str, StoredTensor],
    config: Mapping[str, Any],
    naming: Naming,
) -> dict[str, StoredTensor]:
    """`base` has standard names. `adapter` and `config` are as PEFT saved them."""
    replacements: dict[str, StoredTensor] = {}
    updates: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)  # by module, then by part
    for stored_name, tensor in adapter.items():
        name = adapter_format.tensor_name(stored_name)
        if is_other_head(name) or is_vision(name):
            continue
        if 0 in tensor.shape:
            raise ConfigError(f"the adapter's {name} is empty: its shards were never gathered")
        update = _UPDATE.fullmatch(name)
        if update is None:
            replacements[name] = tensor
        else:
            module, part = update.groups()
            updates[module][part] = tensor[(ALL,)].float()
    if not updates:
        raise ConfigError("the adapter has no LoRA weights")

    merger = _Merger(base, config, naming, naming.has_root([*replacements, *updates]))
    merger.replace(replacements)
    token_rows = {
        module: parts.pop(_TOKEN_ROWS) for module, parts in updates.items() if _TOKEN_ROWS in parts
    }
    merger.set_token_rows(token_rows)
    for module, parts in updates.items():
        if parts:
            merger.add_lora(module, parts)
    return merger.tensors


class _Merger:
    """A `module` is named as in the adapter, since its config's patterns refer to that name."""

    def __init__(
        self,
        base: Mapping[str, StoredTensor],
        config: Mapping[str, Any],
        naming: Naming,
        has_root: bool,
    ) -> None:
        self.tensors = with_ties(base, naming)
        self._config = config
        self._naming = naming
        self._has_root = has_root

    def replace(self, replacements: Mapping[str, StoredTensor]) -> None:
        """Saved embeddings and biases overwrite the base's weights, and so those tied to them.

        A module in `modules_to_save` is a copy, which no other shares.
        """
        saved_modules = tuple(self._config.get("modules_to_save") or ())
        overwrites = {}
        copies = {}
        for stored_name, tensor in replacements.items():
            plain_name = _PEFT_WRAPPERS.sub("", stored_name)
            module, _, _ = plain_name.rpartition(".")
            name = self._existing(plain_name)
            is_copy = ".modules_to_save." in stored_name or module.endswith(saved_modules)
            if is_copy and ".original_module." not in stored_name:
                copies[name] = tensor
            else:
                overwrites[name] = tensor

        shared = {}
        for name, tensor in overwrites.items():
            for other in (self._naming.embedding, *self._naming.tied):
                if self.tensors.get(other) is self.tensors[name]:
                    shared[other] = tensor
        self.tensors |= shared | overwrites | copies

    def set_token_rows(self, rows_by_module: Mapping[str, Tensor]) -> None:
        """For `trainable_token_indices`. Tied weights follow the embedding, or have their own."""
        trained = {}
        for module, rows in rows_by_module.items():
            trained[self._existing(f"{module}.weight")] = (self._token_ids(module), rows)
        embedding = trained.get(self._naming.embedding)
        if embedding is not None:
            for name in self._naming.tied:
                token_ids, rows = trained.get(name, embedding)
                trained[name] = (token_ids or embedding[0], rows)
        for name, (token_ids, rows) in trained.items():
            self.tensors[name] = _with_rows(name, self.tensors[name], token_ids, rows)

    def add_lora(self, module: str, parts: dict[str, Tensor]) -> None:
        name = self._existing(f"{module}.weight")
        is_embedding = "lora_embedding_A" in parts
        kind = "lora_embedding" if is_embedding else "lora"
        needed = {f"{kind}_A", f"{kind}_B"}
        if self._config.get("use_dora"):
            needed.add("lora_magnitude_vector")
        if parts.keys() - {"lora_B.bias"} != needed:
            found = " and ".join(sorted(parts))
            raise ConfigError(f"the adapter has {found} for {module}, not {sorted(needed)}")

        a = parts[f"{kind}_A"]  # [rank, in]
        scale = adapter_format.scale(self._config, module, rank=len(a))
        b = parts[f"{kind}_B"] * scale  # [out, rank]
        pattern = self._naming.transposed
        is_transposed = is_embedding or bool(pattern and re.search(pattern, name))
        left, right = (a.t(), b.t()) if is_transposed else (b, a)
        weight = _plus_product(name, self.tensors[name], left, right)
        if "lora_magnitude_vector" in parts:
            weight = _with_norms(name, weight, parts["lora_magnitude_vector"], is_transposed)
        self.tensors[name] = weight

        if "lora_B.bias" in parts:
            bias = name.removesuffix("weight") + "bias"
            if bias not in self.tensors:
                raise ConfigError(f"lora_bias is not supported on {module}, which has no bias")
            self.tensors[bias] = self.tensors[bias][(ALL,)].float() + scale * parts["lora_B.bias"]

    def _existing(self, stored_name: str) -> str:
        name = self._naming.standard(stored_name, self._has_root)
        if name not in self.tensors:
            raise ConfigError(f"the adapter changes {stored_name}, which its base model lacks")
        return name

    def _token_ids(self, module: str) -> list[int]:
        given = self._config.get("trainable_token_indices") or []
        if isinstance(given, Mapping):
            return next((ids for ending, ids in given.items() if module.endswith(ending)), [])
        return list(given)


def _plus_product(name: str, base: StoredTensor, left: Tensor, right: Tensor) -> ComputedTensor:
    are_matrices = left.ndim == right.ndim == 2 and left.shape[1] == len(right)
    if not are_matrices or tuple(base.shape) != (len(left), right.shape[1]):
        raise _misfit(name, base)

    def compute(rows: slice, columns: slice) -> Tensor:
        return torch.addmm(base[rows, columns].float(), left[rows], right[:, columns])

    return ComputedTensor(tuple(base.shape), compute)


def _with_norms(
    name: str, weight: ComputedTensor, magnitudes: Tensor, is_transposed: bool
) -> ComputedTensor:
    """DoRA: each output's weights are scaled to a trained norm."""
    norms = weight[(ALL,)].norm(dim=0 if is_transposed else 1, keepdim=True)
    if magnitudes.numel() != norms.numel():
        raise _misfit(name, weight)
    factors = (magnitudes.view_as(norms) / norms).expand(weight.shape)

    def compute(rows: slice, columns: slice) -> Tensor:
        return weight[rows, columns] * factors[rows, columns]

    return ComputedTensor(weight.shape, compute)


def _with_rows(name: str, base: StoredTensor, token_ids: list[int], rows: Tensor) -> Tensor:
    """Tokens that were added to the vocabulary need no saved embedding if all were trained."""
    count, width = base.shape
    added = sorted(token_id for token_id in token_ids if token_id >= count)
    if rows.shape != (len(token_ids), width) or added != list(range(count, count + len(added))):
        raise _misfit(name, base)
    table = torch.empty(count + len(added), width)
    table[:count] = base[(ALL,)]
    table[token_ids] = rows
    return table


def _misfit(name: str, base: StoredTensor) -> ConfigError:
    shape = tuple(base.shape)
    return ConfigError(f"the adapter is for another model: it does not fit {name}, of {shape}")
