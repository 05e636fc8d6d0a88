"""A checkpoint in the one form that models declare, however it was saved."""

import re
from collections.abc import Mapping, Sequence

from octavo.engine.errors import ConfigError
from octavo.engine.loading.checkpoint import StoredTensor
from octavo.engine.loading.formats.layouts import join_quantized
from octavo.engine.loading.formats.quantized import QuantizedTensor
from octavo.engine.loading.formats.schemes import Scheme
from octavo.engine.loading.names import Naming
from octavo.engine.loading.views import Entry, RowRange, Transposed

Tensors = dict[str, StoredTensor]

# [experts, out, in], and whatever follows: nothing, `_scale_inv`, or a part such as `.weight`.
_FUSED_EXPERTS = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)(.*)")
_GATE_UP = re.compile(r"(.+\.experts\.\d+)\.gate_up_proj\.weight")


def standard_tensors(
    tensors: Mapping[str, StoredTensor], naming: Naming, schemes: Sequence[Scheme]
) -> Tensors:
    """Each matrix is one tensor under its standard name, and each expert has its own.

    The result may be passed in again, and stays as it is.
    """
    if schemes and naming.transposed:
        raise ConfigError("a quantized checkpoint is not supported for this architecture")
    by_expert = _split_experts(naming.renamed(tensors), naming.has_paired_experts)
    joined = join_quantized(by_expert, schemes)
    return joined if naming.has_paired_experts else _split_gate_up(joined)


def _split_experts(tensors: Tensors, are_transposed: bool) -> Tensors:
    split: Tensors = {}
    for name, tensor in tensors.items():
        fused = _FUSED_EXPERTS.fullmatch(name)
        if fused is None or not tensor.shape:
            _add(split, name, tensor)
            continue
        experts, projection, suffix = fused.groups()
        part = suffix if suffix.startswith(".") else f".weight{suffix}"
        for index in range(tensor.shape[0]):
            own: StoredTensor = Entry(tensor, index)
            if are_transposed and not suffix:
                own = Transposed(own)
            _add(split, f"{experts}.{index}.{projection}{part}", own)
    return split


def _split_gate_up(tensors: Tensors) -> Tensors:
    split: Tensors = {}
    for name, tensor in tensors.items():
        fused = _GATE_UP.fullmatch(name)
        if fused is None or len(tensor.shape) != 2:
            _add(split, name, tensor)
            continue
        half = tensor.shape[0] // 2
        _add(split, f"{fused[1]}.gate_proj.weight", _rows(tensor, 0, half))
        _add(split, f"{fused[1]}.up_proj.weight", _rows(tensor, half, tensor.shape[0] - half))
    return split


def _rows(tensor: StoredTensor, start: int, length: int) -> StoredTensor:
    if isinstance(tensor, QuantizedTensor):
        return tensor.narrowed(start, length)
    return RowRange(tensor, start, length)


def _add(tensors: Tensors, name: str, tensor: StoredTensor) -> None:
    if name in tensors:
        raise ConfigError(f"the checkpoint has the weight {name} twice: once fused")
    tensors[name] = tensor
