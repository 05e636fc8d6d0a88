"""Readings of transformers' configs that several families share."""

from typing import TYPE_CHECKING, Any

from octavo.engine.errors import ConfigError

if TYPE_CHECKING:
    from octavo.kernels.interface import Activation

_ACTIVATIONS: dict[str, "Activation"] = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def activation(name: str) -> "Activation":
    if name not in _ACTIVATIONS:
        raise ConfigError(
            f"activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


def context_length(requested: int | None, trained: int) -> int:
    if requested is not None and requested > trained:
        raise ConfigError(
            f"max_model_len is {requested}, but the model has only {trained} positions"
        )
    return requested or trained


def kv_shapes(config: Any) -> list[tuple[int, int]]:
    """Each layer's KV heads and their size, which are all that `per_layer_config` may change."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    shapes = [(heads, size)] * config.num_hidden_layers
    for layer, own in (getattr(config, "per_layer_config", None) or {}).items():
        unsupported = own.keys() - {"num_key_value_heads", "head_dim"}
        if unsupported:
            raise ConfigError(f"per_layer_config has {min(unsupported)}, which is not supported")
        shapes[int(layer)] = (own.get("num_key_value_heads", heads), own.get("head_dim", size))
    return shapes
