"""TensorRT-LLM's two LoRA tensors, as its converter `hf_lora_convert.py` writes them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError

_LLAMA, _GPT2, _T5 = "model.layers.{}.", "h.{}.", "decoder.block.{}.layer."
_SELF, _CROSS, _DENSE = (
    f"{_T5}0.SelfAttention.",
    f"{_T5}1.EncDecAttention.",
    f"{_T5}2.DenseReluDense.",
)
_OPT, _NEOX = "decoder.layers.{}.", "gpt_neox.layers.{}."
_GPT2_QKV = f"{_GPT2}attn.c_attn"

# Module id to the families that it may mean. 5 is the gate and 7 is up, although the comments in
# NVIDIA's config.pbtxt say the reverse.
_FAMILIES = {
    0: [_GPT2_QKV, f"{_LLAMA}self_attn.qkv_proj", f"{_NEOX}attention.query_key_value"],
    1: [f"{_LLAMA}self_attn.q_proj", f"{_SELF}q", f"{_OPT}self_attn.q_proj"],
    2: [f"{_LLAMA}self_attn.k_proj", f"{_SELF}k", f"{_OPT}self_attn.k_proj"],
    3: [f"{_LLAMA}self_attn.v_proj", f"{_SELF}v", f"{_OPT}self_attn.v_proj"],
    4: [
        f"{_LLAMA}self_attn.o_proj",
        f"{_GPT2}attn.c_proj",
        f"{_SELF}o",
        f"{_OPT}self_attn.out_proj",
        f"{_NEOX}attention.dense",
    ],
    5: [
        f"{_LLAMA}mlp.gate_proj",
        f"{_GPT2}mlp.c_fc",
        f"{_DENSE}wi",
        f"{_DENSE}wi_0",
        f"{_OPT}fc1",
        f"{_NEOX}mlp.dense_h_to_4h",
    ],
    6: [
        f"{_LLAMA}mlp.down_proj",
        f"{_GPT2}mlp.c_proj",
        f"{_DENSE}wo",
        f"{_OPT}fc2",
        f"{_NEOX}mlp.dense_4h_to_h",
    ],
    7: [f"{_LLAMA}mlp.up_proj", f"{_DENSE}wi_1"],
    9: [f"{_CROSS}q"],
    10: [f"{_CROSS}k"],
    11: [f"{_CROSS}v"],
    12: [f"{_CROSS}o"],
    18: [f"{_LLAMA}mlp.gate_up_proj"],
}
_FUSED = {0: (1, 2, 3), 8: (9, 10, 11), 18: (5, 7)}  # their outputs lie side by side
_MAX_ROWS = 2**13  # more than any model has projections


def adapter_from_tensors(
    weights: np.ndarray, config: np.ndarray, projections: Mapping[str, list[int]]
) -> Adapter:
    """Row m holds A [rank, in] and then B [out, rank], for its (module, layer, rank)."""
    if len(weights) != len(config):
        raise InvalidRequestError(
            "lora_config", f"has {len(config)} rows for {len(weights)} of lora_weights"
        )
    if len(config) > _MAX_ROWS:
        raise InvalidRequestError("lora_config", f"has more than {_MAX_ROWS} rows")
    if len(np.unique(config[:, :2], axis=0)) < len(config):
        raise InvalidRequestError("lora_config", "has two rows for one module of one layer")
    updates = defaultdict(list)
    for row, (module, layer, rank) in zip(weights, config.tolist(), strict=True):
        parts = list(_parts(module, projections))
        if not parts or not 0 <= layer < projections[parts[0][0]][0] or rank < 1:
            raise InvalidRequestError(
                "lora_config",
                f"has module {module} of layer {layer} with rank {rank}, which this model lacks",
            )
        inputs, outputs = projections[parts[0][0]][1], sum(len(own) for _, own in parts)
        if len(row) < (size := rank * (inputs + outputs)) or row[size:].any():
            raise InvalidRequestError(
                "lora_weights",
                f"is for another model: module {module} at rank {rank} takes {size} values",
            )
        a, b = row[: rank * inputs].reshape(rank, -1), row[rank * inputs : size].reshape(-1, rank)
        for family, own in parts:
            whole = np.zeros((projections[family][2], rank), np.float32)
            whole[own], b = b[: len(own)], b[len(own) :]
            updates[family.format(layer)].append((a, whole))
    # Several updates of one projection add up to one of a higher rank.
    pairs = {
        name: (np.vstack([a for a, _ in each]), np.hstack([b for _, b in each]))
        for name, each in updates.items()
    }
    return Adapter.of(pairs, "lora_weights")


def _parts(module: int, projections: Mapping[str, list[int]]) -> Iterator[tuple[str, range]]:
    """The families that a module adapts, each with the outputs that it covers."""
    if families := [family for family in _FAMILIES.get(module, ()) if family in projections]:
        yield families[0], range(projections[families[0]][2])
    elif module in _FUSED[0] and _GPT2_QKV in projections:
        width = projections[_GPT2_QKV][2] // 3
        yield _GPT2_QKV, range((module - 1) * width, module * width)
    else:
        for part in _FUSED.get(module, ()):
            yield from _parts(part, projections)
