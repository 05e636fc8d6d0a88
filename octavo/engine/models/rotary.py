"""The table of rotary angles."""

import math
from typing import Any

import torch
from torch import Tensor

from octavo.engine.errors import ConfigError


def rotary_table(parameters: dict[str, Any], head_dim: int, length: int) -> Tensor:
    """[length, head_dim] float32, cosines then sines, from transformers' `rope_parameters`."""
    if parameters.get("partial_rotary_factor", 1.0) != 1.0:
        raise ConfigError("partial_rotary_factor is not supported")
    frequencies = 1.0 / parameters["rope_theta"] ** (
        torch.arange(0, head_dim, 2).float() / head_dim
    )
    match parameters.get("rope_type", "default"):
        case "default":
            pass
        case "linear":
            frequencies /= parameters["factor"]
        case "llama3":
            frequencies = _slow_long_waves(frequencies, parameters)
        case other:
            raise ConfigError(
                f"rope_type {other!r} is not supported; these are: default, linear, llama3"
            )
    angles = torch.outer(torch.arange(length).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def _slow_long_waves(frequencies: Tensor, parameters: dict[str, Any]) -> Tensor:
    """Waves that turned rarely in the original context are slowed; the fast ones stay."""
    turns = parameters["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return kept * frequencies + (1 - kept) * frequencies / parameters["factor"]
