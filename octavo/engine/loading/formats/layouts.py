"""How each format stores a weight of N outputs and K inputs in G groups."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from hashlib import blake2b

import torch
from torch import Tensor

from octavo.engine.errors import ConfigError
from octavo.engine.loading.checkpoint import StoredTensor
from octavo.engine.loading.formats.parts import (
    FLOATS,
    INTEGERS,
    Parts,
    by_block,
    converted,
    plane_of,
    transposed,
    unpacked,
    words_for,
)
from octavo.engine.loading.formats.quantized import Plane, QuantizedTensor, StoredPacking
from octavo.engine.loading.formats.schemes import Layout, Scheme
from octavo.engine.loading.views import read_whole
from octavo.kernels.packing import BITS, FP8

_QUANTIZED_PART = re.compile(
    r"(.+)\.(qweight|weight_packed|weight_scale|weight_scale_inv|weight_blocks)"
)
# Activations and KV are never scaled, so what calibration found for them is not needed.
_CALIBRATION = re.compile(
    r"(\.(input|input_global|output|kv|[qkv]|prob)|activation)_(scale|zero_point)$"
)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # a word's nibbles hold outputs 0, 2, 4, 6, 1, 3, 5, 7


def join_quantized(
    tensors: Mapping[str, StoredTensor], schemes: Sequence[Scheme]
) -> dict[str, StoredTensor]:
    """Each quantized module's tensors become its `weight`. Any module may have stayed plain."""
    joined = {name: tensor for name, tensor in tensors.items() if not _CALIBRATION.search(name)}
    matches = map(_QUANTIZED_PART.fullmatch, tensors)
    for module in dict.fromkeys(match[1] for match in matches if match):
        weight, taken = _read_module(module, tensors, schemes)
        for name in taken:
            del joined[name]
        if f"{module}.weight" in joined:
            raise ConfigError(f"the checkpoint has the weight of {module} twice: once quantized")
        joined[f"{module}.weight"] = weight
    return joined


def _read_module(
    module: str, tensors: Mapping[str, StoredTensor], schemes: Sequence[Scheme]
) -> tuple[QuantizedTensor, set[str]]:
    """By the first scheme that its tensors fit. Also returns their names."""
    problems = []
    for scheme in schemes:
        parts = Parts(module, tensors)
        try:
            return _READERS[scheme.layout](parts, scheme), parts.taken
        except ConfigError as error:
            problems.append(str(error))
    undeclared = f"{module} is quantized, but config.json has no quantization_config for weights"
    raise ConfigError("; or ".join(dict.fromkeys(problems)) or undeclared)


class _Weight:
    """Collects a weight's planes. What most formats store alike is read here."""

    def __init__(self, parts: Parts, scheme: Scheme, outputs: int, inputs: int) -> None:
        self._parts = parts
        self._encoding = scheme.encoding
        self._shape = (outputs, inputs)
        self._block_rows = scheme.block[0] or outputs
        self._group_size = min(scheme.block[1] or inputs, inputs)
        self.num_groups = math.ceil(inputs / self._group_size)

    def per_block(self, part: str, *dtypes: torch.dtype) -> tuple[Plane, torch.dtype]:
        num_blocks = math.ceil(self._shape[0] / self._block_rows)
        stored = self._parts.take(part, dtypes, num_blocks, self.num_groups, squeezed=True)
        return by_block(stored, self._block_rows, self.num_groups), stored.dtype

    def per_column(self, part: str) -> tuple[Plane, torch.dtype]:
        """Stored as [G, N]."""
        stored = self._parts.take(part, FLOATS, self.num_groups, self._shape[0])
        return transposed(plane_of(stored)), stored.dtype

    def powers_of_two(self, part: str) -> tuple[Plane, torch.dtype]:
        """Stored as biased exponents."""
        exponents, _ = self.per_block(part, torch.uint8)
        return converted(exponents, lambda x: torch.exp2(x.float() - 127)), torch.bfloat16

    def finish(
        self,
        codes: Plane,
        scales: tuple[Plane, torch.dtype],
        zeros: Plane | None = None,
        global_scale: float = 1.0,
    ) -> QuantizedTensor:
        scale_plane, scale_dtype = scales
        g_idx = self._g_idx()
        order = b"" if g_idx is None else blake2b(g_idx.numpy().tobytes()).digest()
        has_zeros = zeros is not None
        packing = StoredPacking(
            self._encoding, self._group_size, self.num_groups, scale_dtype, has_zeros, order
        )
        return QuantizedTensor(self._shape, packing, codes, scale_plane, zeros, g_idx, global_scale)

    def _g_idx(self) -> Tensor | None:
        """None if the inputs are in order, as they are without `desc_act`."""
        part = "g_idx" if "g_idx" in self._parts else "weight_g_idx"
        if part not in self._parts:
            return None
        inputs = self._shape[1]
        g_idx = read_whole(self._parts.take(part, INTEGERS, inputs)).to(torch.int32, copy=True)
        is_in_order = bool((g_idx == torch.arange(inputs) // self._group_size).all())
        if is_in_order or bool((g_idx == -1).all()):  # compressed-tensors' mark for unused
            return None
        if g_idx.min() < 0 or g_idx.max() >= self.num_groups:
            raise self._parts.error(part, f"names a group outside its {self.num_groups}")
        return g_idx


def _bytes(parts: Parts, scheme: Scheme) -> QuantizedTensor:
    """`weight` [N, K], in FP8 or signed int8. Despite its name, `weight_scale_inv` multiplies."""
    is_fp8 = scheme.encoding == "fp8"
    stored = parts.matrix("weight", FP8 if is_fp8 else torch.int8)
    weight = _Weight(parts, scheme, *stored.shape)
    scale_part = "weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"
    scales = weight.per_block(scale_part, *FLOATS)
    if is_fp8:
        return weight.finish(converted(plane_of(stored), lambda x: x.view(torch.uint8)), scales)
    zeros = None
    if "weight_zero_point" in parts:
        signed_zeros, _ = weight.per_block("weight_zero_point", torch.int8)
        zeros = converted(signed_zeros, _unsigned)
    return weight.finish(converted(plane_of(stored), _unsigned), scales, zeros)


def _packed(parts: Parts, scheme: Scheme) -> QuantizedTensor:
    """`weight_packed` is packed along K, but `weight_zero_point` along N."""
    bits = BITS[scheme.encoding]
    outputs, inputs = read_whole(parts.take("weight_shape", INTEGERS, 2)).tolist()
    if min(outputs, inputs) < 1:
        raise parts.error("weight_shape", f"is {outputs} by {inputs}")
    weight = _Weight(parts, scheme, outputs, inputs)
    codes = unpacked(plane_of(parts.words("weight_packed", outputs, inputs, bits)), bits)
    zeros = None
    if "weight_zero_point" in parts:
        shape = (words_for(outputs, bits), weight.num_groups)
        stored = parts.take("weight_zero_point", [torch.int32], *shape)
        zeros = transposed(unpacked(transposed(plane_of(stored)), bits))
    return weight.finish(codes, weight.per_block("weight_scale", *FLOATS), zeros)


def _awq(parts: Parts, scheme: Scheme) -> QuantizedTensor:
    """`qweight` [K, N/8] and `qzeros` [G, N/8]."""
    stored = parts.matrix("qweight", torch.int32)
    inputs = stored.shape[0]
    outputs = 8 * stored.shape[1]
    weight = _Weight(parts, scheme, outputs, inputs)
    qzeros = parts.words("qzeros", weight.num_groups, outputs, bits=4)
    codes = transposed(unpacked(plane_of(stored), 4, order=_AWQ_ORDER))
    zeros = transposed(unpacked(plane_of(qzeros), 4, order=_AWQ_ORDER))
    return weight.finish(codes, weight.per_column("scales"), zeros)


def _gptq(parts: Parts, scheme: Scheme) -> QuantizedTensor:
    """`qweight` [K * bits / 32, N] is packed along K, but `qzeros` [G, N * bits / 32] along N."""
    bits = BITS[scheme.encoding]
    stored = parts.matrix("qweight", torch.int32)
    inputs = stored.shape[0] * 32 // bits
    outputs = stored.shape[1]
    weight = _Weight(parts, scheme, outputs, inputs)
    qzeros = plane_of(parts.words("qzeros", weight.num_groups, outputs, bits))
    if scheme.layout == "gptq":
        # Its zeros are one too low. Adding to whole words also undoes the borrow of a zero of 0.
        ones = 0x11111111 if bits == 4 else 0x01010101
        qzeros = converted(qzeros, lambda words: words + ones)
    codes = unpacked(transposed(plane_of(stored)), bits)
    return weight.finish(codes, weight.per_column("scales"), transposed(unpacked(qzeros, bits)))


def _fp4(parts: Parts, scheme: Scheme) -> QuantizedTensor:
    """Codes [N, K/2]. MXFP4's scales are exponents; NVFP4's are FP8, with one more for all."""
    stored = parts.matrix("weight" if scheme.layout == "modelopt" else "weight_packed", torch.uint8)
    weight = _Weight(parts, scheme, stored.shape[0], 2 * stored.shape[1])
    codes = unpacked(plane_of(stored), 4, word_bits=8)
    if scheme.layout == "mxfp4":
        return weight.finish(codes, weight.powers_of_two("weight_scale"))
    part = "weight_scale_2" if scheme.layout == "modelopt" else "weight_global_scale"
    stored_scale = read_whole(parts.take(part, FLOATS, 1, squeezed=True)).float()
    global_scale = stored_scale if scheme.layout == "modelopt" else 1 / stored_scale
    scales = weight.per_block("weight_scale", FP8)
    return weight.finish(codes, scales, global_scale=global_scale.item())


def _mxfp4_blocks(parts: Parts, scheme: Scheme) -> QuantizedTensor:
    """gpt-oss's MXFP4, whose codes are [N, G, 16]."""
    outputs, num_groups = parts.matrix("weight_scales", torch.uint8).shape
    stored = parts.take("weight_blocks", [torch.uint8], outputs, num_groups, 16)
    weight = _Weight(parts, scheme, outputs, 32 * num_groups)
    codes = unpacked(lambda rows, columns: stored[rows,].flatten(1)[:, columns], 4, word_bits=8)
    return weight.finish(codes, weight.powers_of_two("weight_scales"))


def _unsigned(signed: Tensor) -> Tensor:
    return signed.view(torch.uint8) ^ 128


_READERS: dict[Layout, Callable[[Parts, Scheme], QuantizedTensor]] = {
    "bytes": _bytes,
    "packed": _packed,
    "awq": _awq,
    "gptq": _gptq,
    "gptq_v2": _gptq,
    "mxfp4": _fp4,
    "mxfp4_blocks": _mxfp4_blocks,
    "nvfp4": _fp4,
    "modelopt": _fp4,
}
