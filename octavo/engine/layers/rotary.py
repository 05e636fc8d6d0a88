"""The table of rotary angles, from the `rope_parameters` of transformers' config."""

import math
from typing import Any

import torch
from torch import Tensor

from octavo.engine.errors import ConfigError

RopeParameters = dict[str, Any]


def rotary_table(config: Any, head_dim: int, length: int, layer_type: str = "") -> Tensor:
    """[length, rotated width] float32: cosines, then sines."""
    rope = config.rope_parameters.get(layer_type, config.rope_parameters)
    width = int(head_dim * rope.get("partial_rotary_factor", 1.0))
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2).float() / width)
    original_length = _original_length(rope, config)
    factor = rope.get("factor") or config.max_position_embeddings / original_length

    # Scaling blends each frequency with itself divided by `factor`.
    unscaled_share: Tensor | float = 1.0
    attention_factor = 1.0
    match rope.get("rope_type", "default"):
        case "default":
            pass
        case "proportional":  # the whole head's frequencies, of which the slow ones stand still
            frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim)
            frequencies[width // 2 :] = 0
            frequencies /= rope.get("factor", 1.0)
        case "linear":
            unscaled_share = 0.0
        case "llama3":
            unscaled_share = _llama3_ramp(rope, frequencies, original_length)
        case "yarn":
            unscaled_share = _yarn_ramp(rope, width, original_length)
            attention_factor = rope.get("attention_factor") or _yarn_attention_factor(rope, factor)
        case "longrope" if length <= original_length:
            frequencies = frequencies / torch.tensor(rope["short_factor"])
            default = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original_length))
            attention_factor = rope.get("attention_factor") or default
        case "longrope":
            # A sequence that outgrew that length would change its angles, and with them all its KV.
            raise ConfigError(
                f"rope_type 'longrope' needs a max_model_len of at most {original_length}"
            )
        case other:
            raise ConfigError(
                f"rope_type {other!r} is not supported; these are: default, linear, llama3, yarn,"
                " longrope, proportional"
            )
    frequencies = unscaled_share * frequencies + (1 - unscaled_share) * frequencies / factor
    angles = torch.outer(torch.arange(length).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * attention_factor


def query_scales(config: Any, length: int) -> Tensor:
    """[length, 1, 1] float32. They grow by a step each time that the original context is passed."""
    rope = config.rope_parameters
    num_passed = torch.arange(length) // _original_length(rope, config)
    growth: float = rope.get("llama_4_scaling_beta") or 0.0
    return (1 + growth * num_passed.log1p()).view(-1, 1, 1)


def max_positions(config: Any) -> int:
    """YaRN is often switched on without raising `max_position_embeddings`."""
    rope = config.rope_parameters
    if rope.get("rope_type") != "yarn":
        return int(config.max_position_embeddings)
    scaled_length = _original_length(rope, config) * (rope.get("factor") or 1)
    return int(max(config.max_position_embeddings, scaled_length))


def _original_length(rope: RopeParameters, config: Any) -> int:
    length: int = rope.get("original_max_position_embeddings") or config.max_position_embeddings
    return length


def _llama3_ramp(rope: RopeParameters, frequencies: Tensor, original_length: int) -> Tensor:
    """1 for pairs that rotated many times in the original context, and 0 for the slow ones."""
    low = rope["low_freq_factor"]
    high = rope["high_freq_factor"]
    rotations = original_length * frequencies / (2 * math.pi)
    return ((rotations - low) / (high - low)).clamp(0, 1)


def _yarn_ramp(rope: RopeParameters, width: int, original_length: int) -> Tensor:
    """From 1 at the pair that rotated `beta_fast` times in the original context, to 0 at the one
    that rotated `beta_slow` times."""

    def pair_index(rotations: float) -> float:
        return width / 2 * math.log(original_length / (2 * math.pi * rotations), rope["rope_theta"])

    first = pair_index(rope.get("beta_fast") or 32)
    last = pair_index(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, width - 1)
    ramp_length = (last - first) or 1e-3
    return 1 - ((torch.arange(width // 2) - first) / ramp_length).clamp(0, 1)


def _yarn_attention_factor(rope: RopeParameters, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    mscale = rope.get("mscale")
    mscale_all_dim = rope.get("mscale_all_dim")
    if mscale and mscale_all_dim:
        return float((1 + mscale * growth) / (1 + mscale_all_dim * growth))
    return 1 + growth
