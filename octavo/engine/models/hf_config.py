"""Readings of transformers' configs that several families share."""

from octavo.engine.errors import ConfigError
from octavo.kernels.interface import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def activation(name: str) -> Activation:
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
