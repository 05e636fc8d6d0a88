"""The table of rotary angles, from the `rope_parameters` of transformers' config."""

import math
from typing import Any

import torch
from torch import Tensor

from octavo.engine.errors import ConfigError

Parameters = dict[str, Any]


def rotary_table(config: Any, head_dim: int, length: int, layer_type: str = "") -> Tensor:
    """[length, rotated width] float32: cosines, then sines."""
    parameters = config.rope_parameters.get(layer_type, config.rope_parameters)
    width = int(head_dim * parameters.get("partial_rotary_factor", 1.0))
    frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, width, 2).float() / width)
    original = parameters.get("original_max_position_embeddings") or config.max_position_embeddings
    factor = parameters.get("factor") or config.max_position_embeddings / original
    kept: Tensor | float = 1.0  # the share of each frequency that is not slowed by `factor`
    gain = 1.0
    match parameters.get("rope_type", "default"):
        case "default":
            pass
        case "linear":
            kept = 0.0
        case "llama3":  # waves that turned often in the original context stay
            low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
            kept = ((original * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        case "yarn":
            kept, gain = _yarn_kept(parameters, width, original), _yarn_gain(parameters, factor)
        case "longrope" if length <= original:
            frequencies = frequencies / torch.tensor(parameters["short_factor"])
            gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        case "longrope":  # its angles would change once a sequence grows, and with them all its KV
            raise ConfigError(f"rope_type 'longrope' needs a max_model_len of at most {original}")
        case other:
            raise ConfigError(
                f"rope_type {other!r} is not supported; these are: default, linear, llama3, yarn,"
                " longrope"
            )
    frequencies = kept * frequencies + (1 - kept) * frequencies / factor
    angles = torch.outer(torch.arange(length).float(), frequencies)
    if parameters.get("rope_type") in ("yarn", "longrope"):
        gain = parameters.get("attention_factor") or gain
    return torch.cat([angles.cos(), angles.sin()], dim=1) * gain


def stretched_length(config: Any) -> int:
    """The positions that a model has. YaRN is often switched on without raising their number."""
    parameters, stated = config.rope_parameters, config.max_position_embeddings
    if parameters.get("rope_type") != "yarn":
        return int(stated)
    original = parameters.get("original_max_position_embeddings") or stated
    return int(max(stated, original * (parameters.get("factor") or 1)))


def _yarn_kept(parameters: Parameters, width: int, original: int) -> Tensor:
    """A ramp over the pairs, between those that turned `beta_fast` and `beta_slow` times."""
    fast, slow = (
        width / 2 * math.log(original / (2 * math.pi * turns), parameters["rope_theta"])
        for turns in (parameters.get("beta_fast") or 32, parameters.get("beta_slow") or 1)
    )
    if parameters.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    first, last = max(fast, 0), min(slow, width - 1)
    return 1 - ((torch.arange(width // 2) - first) / (last - first or 1e-3)).clamp(0, 1)


def _yarn_gain(parameters: Parameters, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    own, of_all = parameters.get("mscale"), parameters.get("mscale_all_dim")
    return float((1 + own * growth) / (1 + of_all * growth)) if own and of_all else 1 + growth
