"""What PEFT's config and tensor names mean, for adapters that are merged or used per request."""

import re
from collections.abc import Mapping
from typing import Any

from octavo.engine.errors import ConfigError
from octavo.engine.loading.names import unwrapped

CONFIG_FILE = "adapter_config.json"

# These are labels, matter only in training, set the scale, or show in the saved tensors.
# Any other option that is switched on may change the arithmetic, and is refused.
_KNOWN_OPTIONS = """alpha_pattern astra_config auto_mapping base_model_name_or_path bias
    corda_config enable_lora ensure_weight_tying eva_config exclude_modules fan_in_fan_out
    inference_mode init_lora_weights layers_pattern layers_to_transform loftq_config lora_alpha
    lora_bias lora_dropout lora_ga_config megatron_config megatron_core merge_weights
    modules_to_save peft_type peft_version qalora_group_size r rank_pattern revision runtime_config
    target_modules task_type trainable_token_indices use_dora use_rslora""".split()
# Others, such as PiSSA, subtract the initial adapter from the base weights.
_INITS_THAT_KEEP_THE_BASE = (None, True, False, "eva", "gaussian", "mica", "nora", "orthogonal")

_ADAPTER_NAME = re.compile(r"\.default(?=\.|$)")  # in a state dict that PEFT did not clean


def check_config(config: Mapping[str, Any]) -> None:
    kind = config.get("peft_type", "LORA")
    if kind != "LORA":
        raise ConfigError(f"the adapter has peft_type {kind}, but only LORA is supported")
    init = config.get("init_lora_weights")
    if (init.lower() if isinstance(init, str) else init) not in _INITS_THAT_KEEP_THE_BASE:
        raise ConfigError(
            f"the adapter has init_lora_weights {init!r}, which changes the base model or is"
            " unknown; convert it to plain LoRA first"
        )
    for option, value in config.items():
        if value and option not in _KNOWN_OPTIONS:
            raise ConfigError(f"the adapter has {option}, which is not supported")


def tensor_name(stored_name: str) -> str:
    """Starting with the module's name in the base model."""
    name = unwrapped(stored_name).removeprefix("base_model.model.")
    return _ADAPTER_NAME.sub("", unwrapped(name))


def scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    """As PEFT computes it: the first pattern that matches the module overrides `lora_alpha`."""
    try:
        alpha = config["lora_alpha"]
        for pattern, own_alpha in (config.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                alpha = own_alpha
                break
        divisor = rank**0.5 if config.get("use_rslora") else rank
        return float(alpha / divisor)
    except (AttributeError, KeyError, TypeError, re.error):
        raise ConfigError("the adapter has no valid lora_alpha in its config") from None
