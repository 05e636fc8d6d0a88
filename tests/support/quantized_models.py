"""Quantized copies of a checkpoint, each with a plain twin that holds what its weights unpack to.

compressed-tensors packs and unpacks its own formats. The others are written here from their
descriptions, and their twins come from the codes before they are packed.
"""

import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny_models import edit_config

FP8 = torch.float8_e4m3fn
PROJECTIONS = r"(_proj|\.w[123])$"
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def save_quantized(source, folder, *formats, modules=PROJECTIONS):
    """Returns the two folders. Several of compressed-tensors' formats take turns."""
    quantized, plain = (Path(shutil.copytree(source, Path(folder, each))) for each in "qp")
    stored = load_file(quantized / "model.safetensors")
    unpacked = dict(stored)
    names = [name.removesuffix(".weight") for name in stored if name.endswith(".weight")]
    config = {}
    for index, module in enumerate(name for name in names if re.search(modules, name)):
        name = formats[index % len(formats)]
        parts, weight, own_config = FORMATS[name](stored.pop(f"{module}.weight").float())
        stored |= {f"{module}.{part}": tensor.contiguous() for part, tensor in parts.items()}
        unpacked[f"{module}.weight"] = weight.float().contiguous()
        groups = config.get("config_groups", {}) | own_config.get("config_groups", {})
        config = own_config | ({"config_groups": groups} if groups else {})
    save_file(stored, quantized / "model.safetensors", metadata={"format": "pt"})
    save_file(unpacked, plain / "model.safetensors", metadata={"format": "pt"})
    edit_config(quantized, quantization_config=config)
    return str(quantized), str(plain)


def rounded_at_load(encoding, weight):
    """What the option `quantization` promises."""
    scales = weight.abs().amax(dim=1, keepdim=True) / (127 if encoding == "int8" else 448)
    codes = (weight / scales).round() if encoding == "int8" else (weight / scales).to(FP8)
    return {"weight": weight}, codes.float() * scales, {}


def _compressed_tensors(preset, stored_as, weight, scale_dtype=torch.float32, **changes):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.format = stored_as
    args = scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | changes)
    sides = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": args.block_structure}
    blocks = _blocks(weight, *sides.get(args.strategy, (1, args.group_size)))
    low = blocks.amin(dim=(1, 3))
    high = blocks.amax(dim=(1, 3))
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(low, high, args, state.get("weight_global_scale"))
    if args.strategy == "tensor":
        scale, zero = scale.flatten(), zero.flatten()
    state |= {"weight_scale": scale.to(scale_dtype), "weight_zero_point": zero}

    compressor = BaseCompressor.get_value_from_registry(stored_as)
    parts = compressor.compress(state, scheme)
    # It rounds the weight to the scales' type, and FP4 to bfloat16. So it gets float32 scales,
    # and the one scale that would make FP4 inexact is applied here.
    exact = dict(parts)
    if args.num_bits == 8 or args.type == "int":
        exact["weight_scale"] = parts["weight_scale"].float()
    global_scale = exact.pop("weight_global_scale", 1)
    unpacked = compressor.decompress(exact, scheme)["weight"].float() / global_scale
    if scheme.input_activations is not None and not scheme.input_activations.dynamic:
        parts["input_scale"] = torch.tensor([0.3])
    groups = {f"{preset} {changes}": scheme.model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": groups}
    return parts, unpacked, config


def _blocks(weight, rows, columns):
    """[row blocks, rows, column blocks, columns]. The last ones are padded with zeros."""
    padded = torch.nn.functional.pad(
        weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows)
    )
    return padded.view(len(padded) // rows, rows, -1, columns)


def _spread(values, weight, rows, columns):
    """From each block's value to each weight's."""
    spread = values.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return spread[: len(weight), : weight.shape[1]]


def _fp8(weight, block=None, config=None):
    sides = block or weight.shape
    scales = _blocks(weight, *sides).abs().amax(dim=(1, 3)) / 448
    spread = _spread(scales, weight, *sides)
    codes = (weight / spread).to(FP8)
    parts = {"weight": codes, "weight_scale": scales[0, 0], "input_scale": torch.tensor(0.3)}
    if block:
        parts = {"weight": codes, "weight_scale_inv": scales}
    config = config or {"quant_method": "fp8", "weight_block_size": block}
    return parts, codes.float() * spread, config


def _modelopt_nvfp4(weight):
    global_scale = weight.abs().max() / (6 * 448)
    scales = (_blocks(weight, 1, 16).abs().amax(dim=(1, 3)) / 6 / global_scale).to(FP8)
    spread = _spread(scales.float() * global_scale, weight, 1, 16)
    codes = ((weight / spread)[..., None] - _FP4).abs().argmin(dim=-1)
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()
    parts = {"weight": packed, "weight_scale": scales, "weight_scale_2": global_scale}
    return parts, _FP4[codes] * spread, {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def _asymmetric(weight, bits, g_idx):
    """Codes [K, N], zeros and float16 scales [G, N], and the weight that they stand for."""
    top = 2**bits - 1
    groups = [weight.T[g_idx == group] for group in range(g_idx.max() + 1)]
    low = torch.stack([group.amin(dim=0) for group in groups]).clamp(max=0)
    high = torch.stack([group.amax(dim=0) for group in groups])
    scales = ((high - low) / top).half()
    zeros = (-low / scales).round().clamp(0, top)
    zeros[0, 0] = 0  # GPTQ stores it as -1
    codes = (weight.T / scales[g_idx] + zeros[g_idx]).round().clamp(0, top)
    return codes, zeros, scales, ((codes - zeros[g_idx]) * scales[g_idx]).T


def _words(codes, bits, order=None):
    """Along the last axis. Place i of a word holds its code `order[i]`."""
    per_word = 32 // bits
    grouped = codes.long().numpy().reshape(len(codes), -1, per_word)
    places = enumerate(order or range(per_word))
    words = sum(grouped[..., code] * 2 ** (bits * place) for place, code in places)
    return torch.from_numpy(words.astype(np.uint32).view(np.int32))


def _awq(weight):
    g_idx = torch.arange(weight.shape[1]) // 32
    codes, zeros, scales, unpacked = _asymmetric(weight, 4, g_idx)
    pack = partial(_words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    parts = {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales}
    return parts, unpacked, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}


def _gptq(weight, bits=4, group_size=32, desc_act=False, layout="gptq"):
    outputs, inputs = weight.shape
    g_idx = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
    if desc_act:  # matrices of one shape share an order: gate and up do, but q and k do not
        g_idx = g_idx[torch.randperm(inputs, generator=torch.Generator().manual_seed(outputs))]
    codes, zeros, scales, unpacked = _asymmetric(weight, bits, g_idx)
    parts = {
        "qweight": _words(codes.T, bits).T,
        "qzeros": _words(zeros - 1 if layout == "gptq" else zeros, bits),
        "scales": scales,
        "g_idx": g_idx.int(),
    }
    config = {"bits": bits, "group_size": group_size, "desc_act": desc_act}
    return parts, unpacked, config | {"quant_method": "gptq", "checkpoint_format": layout}


_packed = partial(_compressed_tensors, "W4A16", "pack-quantized")
FORMATS = {
    "fp8 tensor": _fp8,
    "fp8 block": partial(_fp8, block=[48, 40]),  # no side is a whole number of blocks
    "FP8": partial(_compressed_tensors, "FP8", "float-quantized"),
    "FP8_DYNAMIC": partial(_compressed_tensors, "FP8_DYNAMIC", "float-quantized"),
    "FP8_BLOCK": partial(
        _compressed_tensors, "FP8_BLOCK", "float-quantized", block_structure=[32, 32]
    ),
    "W8A8": partial(_compressed_tensors, "W8A8", "int-quantized"),
    "W8A8 asymmetric": partial(_compressed_tensors, "W8A8", "int-quantized", symmetric=False),
    "W8A16": partial(_compressed_tensors, "W8A16", "pack-quantized", group_size=32),
    "W4A16": partial(_packed, group_size=32, scale_dtype=torch.bfloat16),
    "W4A16 asymmetric": partial(_packed, group_size=16, symmetric=False),
    "MXFP4": partial(_compressed_tensors, "MXFP4A16", "mxfp4-pack-quantized"),
    "NVFP4": partial(_compressed_tensors, "NVFP4A16", "nvfp4-pack-quantized"),
    "modelopt FP8": partial(_fp8, config={"quant_method": "modelopt", "quant_algo": "FP8"}),
    "modelopt NVFP4": _modelopt_nvfp4,
    "awq": _awq,
    "gptq": partial(_gptq, group_size=64),  # the last group is short
    "gptq desc_act": partial(_gptq, desc_act=True),
    "gptq 8 bits": partial(_gptq, bits=8, group_size=-1),
    "gptq_v2": partial(_gptq, layout="gptq_v2"),
}
STORED_FORMATS = list(FORMATS)
FORMATS |= {f"{each} at load": partial(rounded_at_load, each) for each in ("int8", "fp8")}
