"""TensorRT-LLM's two LoRA tensors, as its converter `hf_lora_convert.py` writes them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError

# A projection's pattern is its name in a checkpoint, with {} for the layer.
_LLAMA = "model.layers.{}."
_GPT2 = "h.{}."
_OPT = "decoder.layers.{}."
_NEOX = "gpt_neox.layers.{}."
_T5_SELF = "decoder.block.{}.layer.0.SelfAttention."
_T5_CROSS = "decoder.block.{}.layer.1.EncDecAttention."
_T5_DENSE = "decoder.block.{}.layer.2.DenseReluDense."
_GPT2_QKV = f"{_GPT2}attn.c_attn"

# What each module id means in each model family. 5 is the gate and 7 is up, although the comments
# in NVIDIA's config.pbtxt say the reverse.
_PATTERNS = {
    0: [_GPT2_QKV, f"{_LLAMA}self_attn.qkv_proj", f"{_NEOX}attention.query_key_value"],
    1: [f"{_LLAMA}self_attn.q_proj", f"{_T5_SELF}q", f"{_OPT}self_attn.q_proj"],
    2: [f"{_LLAMA}self_attn.k_proj", f"{_T5_SELF}k", f"{_OPT}self_attn.k_proj"],
    3: [f"{_LLAMA}self_attn.v_proj", f"{_T5_SELF}v", f"{_OPT}self_attn.v_proj"],
    4: [
        f"{_LLAMA}self_attn.o_proj",
        f"{_GPT2}attn.c_proj",
        f"{_T5_SELF}o",
        f"{_OPT}self_attn.out_proj",
        f"{_NEOX}attention.dense",
    ],
    5: [
        f"{_LLAMA}mlp.gate_proj",
        f"{_GPT2}mlp.c_fc",
        f"{_T5_DENSE}wi",
        f"{_T5_DENSE}wi_0",
        f"{_OPT}fc1",
        f"{_NEOX}mlp.dense_h_to_4h",
    ],
    6: [
        f"{_LLAMA}mlp.down_proj",
        f"{_GPT2}mlp.c_proj",
        f"{_T5_DENSE}wo",
        f"{_OPT}fc2",
        f"{_NEOX}mlp.dense_4h_to_h",
    ],
    7: [f"{_LLAMA}mlp.up_proj", f"{_T5_DENSE}wi_1"],
    9: [f"{_T5_CROSS}q"],
    10: [f"{_T5_CROSS}k"],
    11: [f"{_T5_CROSS}v"],
    12: [f"{_T5_CROSS}o"],
    18: [f"{_LLAMA}mlp.gate_up_proj"],
}
_QKV_MODULES = (1, 2, 3)
# A fused module's outputs are those of these modules, side by side.
_FUSED_MODULES = {0: _QKV_MODULES, 8: (9, 10, 11), 18: (5, 7)}
_MAX_ROWS = 2**13  # more than any model has projections

Projections = Mapping[str, list[int]]  # pattern to (layers, input size, output size)
_Pair = tuple[np.ndarray, np.ndarray]  # A [rank, in] and B [out, rank]


class _Part(NamedTuple):
    """The outputs of one of the model's projections that a module adapts."""

    pattern: str
    outputs: range


def adapter_from_tensors(
    weights: np.ndarray, config: np.ndarray, projections: Projections
) -> Adapter:
    """A row of `config` is (module id, layer, rank). Its row of `weights` is A, B and padding."""
    _check_config(config, len(weights))
    pairs_by_name: defaultdict[str, list[_Pair]] = defaultdict(list)
    for row, (module, layer, rank) in zip(weights, config.tolist(), strict=True):
        for name, pair in _read_row(row, module, layer, rank, projections):
            pairs_by_name[name].append(pair)
    merged = {name: _merged(pairs) for name, pairs in pairs_by_name.items()}
    return Adapter.of(merged, "lora_weights")


def _check_config(config: np.ndarray, num_weight_rows: int) -> None:
    if len(config) != num_weight_rows:
        problem = f"has {len(config)} rows for {num_weight_rows} of lora_weights"
        raise InvalidRequestError("lora_config", problem)
    if len(config) > _MAX_ROWS:
        raise InvalidRequestError("lora_config", f"has more than {_MAX_ROWS} rows")
    if len(np.unique(config[:, :2], axis=0)) < len(config):
        raise InvalidRequestError("lora_config", "has two rows for one module of one layer")


def _read_row(
    row: np.ndarray, module: int, layer: int, rank: int, projections: Projections
) -> Iterator[tuple[str, _Pair]]:
    """Each projection that the row adapts, by name. B is zero for outputs that it leaves alone."""
    parts = list(_parts(module, projections))
    num_layers, input_size, _ = projections[parts[0].pattern] if parts else (0, 0, 0)
    if not 0 <= layer < num_layers or rank < 1:
        problem = f"has module {module} of layer {layer} with rank {rank}, which this model lacks"
        raise InvalidRequestError("lora_config", problem)

    a_size = rank * input_size
    size = a_size + rank * sum(len(part.outputs) for part in parts)
    if len(row) < size or row[size:].any():
        problem = f"is for another model: module {module} at rank {rank} takes {size} values"
        raise InvalidRequestError("lora_weights", problem)
    a = row[:a_size].reshape(rank, -1)
    b = row[a_size:size].reshape(-1, rank)

    start = 0
    for pattern, outputs in parts:
        _, _, output_size = projections[pattern]
        padded_b = np.zeros((output_size, rank), np.float32)
        padded_b[outputs] = b[start : start + len(outputs)]
        start += len(outputs)
        yield pattern.format(layer), (a, padded_b)


def _merged(pairs: list[_Pair]) -> _Pair:
    """The sum of several low-rank updates is one update, with the sum of their ranks."""
    return np.vstack([a for a, _ in pairs]), np.hstack([b for _, b in pairs])


def _parts(module: int, projections: Projections) -> Iterator[_Part]:
    """The model may fuse what the module does not, or the reverse."""
    patterns = [pattern for pattern in _PATTERNS.get(module, ()) if pattern in projections]
    if patterns:
        _, _, output_size = projections[patterns[0]]
        yield _Part(patterns[0], range(output_size))
    elif module in _QKV_MODULES and _GPT2_QKV in projections:
        _, _, output_size = projections[_GPT2_QKV]
        width = output_size // 3
        start = _QKV_MODULES.index(module) * width
        yield _Part(_GPT2_QKV, range(start, start + width))
    else:
        for unfused in _FUSED_MODULES.get(module, ()):
            yield from _parts(unfused, projections)
