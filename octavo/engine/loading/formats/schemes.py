"""What the `quantization_config` of a config.json declares. This can be read without torch."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from octavo.engine.errors import ConfigError

if TYPE_CHECKING:
    from octavo.kernels.packing import Encoding

Layout = Literal[
    "bytes", "packed", "awq", "gptq", "gptq_v2", "mxfp4", "mxfp4_blocks", "nvfp4", "modelopt"
]
Settings = Mapping[str, Any]

WHOLE = 0  # as a side of a block
_PER_TENSOR = (WHOLE, WHOLE)
_PER_CHANNEL = (1, WHOLE)
_INTEGERS: dict[int, "Encoding"] = {4: "int4", 8: "int8"}
_BYTE_FORMATS = ("float-quantized", "int-quantized", "naive-quantized")


class Scheme(NamedTuple):
    layout: Layout  # of the stored tensors
    encoding: "Encoding"
    block: tuple[int, int]  # the outputs and inputs that share a scale


def quantization_method(settings: Settings | None) -> str | None:
    if not settings:
        return None
    if not isinstance(settings, Mapping):
        raise ConfigError("quantization_config must be an object")
    is_modelopt = "quant_algo" in settings
    return str(settings.get("quant_method", "modelopt" if is_modelopt else None)).lower()


def read_schemes(settings: Settings | None) -> tuple[Scheme, ...]:
    """Those that the checkpoint's modules may have. Their tensors show which, if any."""
    method = quantization_method(settings)
    if settings is None or method is None:
        return ()
    _check("quant_method", method, _METHODS)
    try:
        return tuple(_METHODS[method](settings))
    except (AttributeError, KeyError, TypeError) as error:
        raise ConfigError(f"the quantization_config of {method} is malformed: {error!r}") from None


def _fp8(settings: Settings) -> list[Scheme]:
    _check("fmt", settings.get("fmt", "e4m3"), ["e4m3"])
    block = settings.get("weight_block_size")
    blocks = [_block("weight_block_size", block)] if block else [_PER_TENSOR, _PER_CHANNEL]
    return [Scheme("bytes", "fp8", each) for each in blocks]


def _awq(settings: Settings) -> list[Scheme]:
    version = settings.get("version") or settings.get("format") or "gemm"
    _check("version", version.lower(), ["gemm"])
    _check("bits", settings["bits"], [4])
    return [Scheme("awq", "int4", _group(settings["group_size"]))]


def _gptq(settings: Settings) -> list[Scheme]:
    layout: Any = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    _check("checkpoint_format", layout, ["gptq", "gptq_v2"])
    _check("bits", settings["bits"], _INTEGERS)
    _refuse(settings, "rotation", "adapter")
    return [Scheme(layout, _INTEGERS[settings["bits"]], _group(settings["group_size"]))]


def _modelopt(settings: Settings) -> list[Scheme]:
    nvfp4 = Scheme("modelopt", "fp4", (1, 16))
    schemes = {
        "FP8": Scheme("bytes", "fp8", _PER_TENSOR),
        "FP8_PER_CHANNEL_PER_TOKEN": Scheme("bytes", "fp8", _PER_CHANNEL),
        "NVFP4": nvfp4,
        "W4A16_NVFP4": nvfp4,
    }
    _check("quant_algo", settings["quant_algo"], schemes)
    return [schemes[settings["quant_algo"]]]


def _compressed_tensors(settings: Settings) -> list[Scheme]:
    _refuse(settings, "transform_config")  # it rotates the activations too
    sparsity = settings.get("sparsity_config") or {}
    _check("sparsity_config.format", sparsity.get("format", "dense"), ["dense"])
    return [
        _config_group(group.get("format") or settings["format"], group["weights"])
        for group in (settings.get("config_groups") or {}).values()
        if group.get("weights")
    ]


def _config_group(stored_as: str, weights: Settings) -> Scheme:
    formats = [*_BYTE_FORMATS, "pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized"]
    _check("format", stored_as, formats)
    block = _block_of_strategy(weights)
    if stored_as == "mxfp4-pack-quantized":
        return Scheme("mxfp4", "fp4", block)
    if stored_as == "nvfp4-pack-quantized":
        return Scheme("nvfp4", "fp4", block)
    bits = weights["num_bits"]
    if stored_as in _BYTE_FORMATS and weights["type"] == "float":
        _check("num_bits", bits, [8])
        return Scheme("bytes", "fp8", block)
    _check("type", weights["type"], ["int"])
    _check("num_bits", bits, _INTEGERS)
    if stored_as in _BYTE_FORMATS:
        return Scheme("bytes", "int8", block)
    return Scheme("packed", _INTEGERS[bits], block)


def _block_of_strategy(weights: Settings) -> tuple[int, int]:
    strategy = weights.get("strategy") or ("group" if weights.get("group_size") else "tensor")
    _check("strategy", strategy, ["tensor", "channel", "group", "tensor_group", "block"])
    if strategy == "tensor":
        return _PER_TENSOR
    if strategy == "channel":
        return _PER_CHANNEL
    if strategy == "block":
        return _block("block_structure", weights["block_structure"])
    return _group(weights["group_size"])


def _group(size: Any) -> tuple[int, int]:
    return _PER_CHANNEL if size == -1 else _block("group_size", [1, size])


def _block(name: str, sides: Any) -> tuple[int, int]:
    if len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides):
        raise ConfigError(f"quantization_config has a {name} that is not a positive size")
    return sides[0], sides[1]


def _check(name: str, value: Any, supported: Collection[Any]) -> None:
    if value not in supported:
        raise ConfigError(
            f"quantization_config has {name} {value!r}, which is not supported; these are:"
            f" {', '.join(map(str, supported))}"
        )


def _refuse(settings: Settings, *names: str) -> None:
    for name in names:
        if settings.get(name):
            raise ConfigError(f"quantization_config has {name}, which is not supported")


_METHODS: dict[str, Callable[[Settings], list[Scheme]]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda _: [Scheme("mxfp4_blocks", "fp4", (1, 32))],
}
