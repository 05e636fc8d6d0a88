"""LoRA adapters as PEFT saves them. No torch, so that a gateway can read them."""

import math
import os
import re
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from octavo.engine.adapters import Adapter, projection_name
from octavo.engine.errors import ConfigError, InvalidRequestError
from octavo.engine.loading.files import ModelFiles, read_json

_FILES = ("adapter_config.json", "adapter_model.safetensors")
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
# These change more than a sum of two small products, and leave no tensor that would show it.
_UNSUPPORTED = """use_dora use_qalora alora_invocation_tokens arrow_config layer_replication
    target_parameters use_bdlora""".split()
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True, eq=False)
class LoRARequest:
    """From a PEFT folder or hub name, or from PEFT's state dict and config.

    The name and the id are only labels: an adapter is known by its weights.
    """

    lora_name: str
    lora_int_id: int = 0
    lora_path: str | os.PathLike[str] | None = None
    lora_tensors: Mapping[str, Any] | None = field(default=None, repr=False, kw_only=True)
    lora_config: Mapping[str, Any] | None = field(default=None, repr=False, kw_only=True)


def adapter_of(request: LoRARequest | None) -> Adapter | None:
    param = "lora_request"
    if request is None:
        return None
    if not isinstance(request, LoRARequest):
        raise InvalidRequestError(param, f"must be a LoRARequest, got {reprlib.repr(request)}")
    if request.lora_path and request.lora_tensors is None:
        return load_adapter(os.fspath(request.lora_path), param)
    if request.lora_path or request.lora_tensors is None or request.lora_config is None:
        raise InvalidRequestError(param, "needs lora_path, or lora_tensors and lora_config")
    tensors = {name: as_floats(param, tensor) for name, tensor in request.lora_tensors.items()}
    return _from_peft(tensors, request.lora_config, param)


def load_adapter(location: str, param: str, ask_hub_again: bool = False) -> Adapter:
    """Files that have been written again are read again."""
    try:
        is_folder = os.path.isdir(os.path.expanduser(location))
        find = _find_files if is_folder or ask_hub_again else _find_on_hub
        config, weights = find(location)
        stamps = tuple((path.stat().st_mtime_ns, path.stat().st_size) for path in (config, weights))
        return _read(config, weights, stamps, param)
    except (ConfigError, OSError, safetensors.SafetensorError) as error:
        raise InvalidRequestError(param, f"cannot be loaded: {error}") from None


def as_floats(param: str, values: Any) -> np.ndarray:
    """A float32 copy of a tensor, an array or nested lists."""
    if hasattr(values, "detach"):
        values = values.detach().float().cpu().numpy()
    try:
        with np.errstate(over="ignore"):
            if isinstance(values, list):  # row by row, so that other threads run
                values = [np.array(row, np.float32) for row in values]
            return np.array(values, np.float32)
    except (TypeError, ValueError, OverflowError):
        raise InvalidRequestError(param, "must be a rectangular array of numbers") from None


def from_bfloat16(data: bytes | memoryview) -> np.ndarray:
    """NumPy lacks the type, which is the top half of a float32."""
    return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)


def _find_files(location: str) -> list[Path]:
    files = ModelFiles(location)
    paths = []
    for name in _FILES:
        path = files.find(name)
        if path is None:
            raise ConfigError(f"{location!r} has no {name}")
        paths.append(path)
    return paths


_find_on_hub = lru_cache(maxsize=1024)(_find_files)  # or each request would ask the hub


@lru_cache(maxsize=16)
def _read(config: Path, weights: Path, stamps: object, param: str) -> Adapter:
    """`stamps` is only part of the cache's key."""
    return _from_peft(dict(_tensors(weights, param)), read_json(config), param)


def _tensors(path: Path, param: str) -> Iterator[tuple[str, np.ndarray]]:
    """One at a time, so that other threads run. safetensors cannot give NumPy a bfloat16."""
    with safetensors.safe_open(path, "numpy") as header, path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        file.seek(8 + header_bytes)  # the tensors follow the header without gaps
        for name in header.offset_keys():
            stored = header.get_slice(name)
            kind = stored.get_dtype()
            shape = stored.get_shape()
            if kind not in _FLOATS:
                raise InvalidRequestError(param, f"has {name} in {kind}, not in a float type")
            data = file.read(math.prod(shape) * np.dtype(_FLOATS[kind]).itemsize)
            values = from_bfloat16(data) if kind == "BF16" else np.frombuffer(data, _FLOATS[kind])
            yield name, values.reshape(shape).astype(np.float32)


def _from_peft(tensors: Mapping[str, np.ndarray], config: Mapping[str, Any], param: str) -> Adapter:
    _check_config(config, param)
    modules: dict[str, dict[str, np.ndarray]] = {}  # each with its "A" and "B"
    for name, tensor in tensors.items():
        match = _TENSOR.fullmatch(name)
        if match is None or tensor.ndim != 2 or not tensor.size:
            problem = f"has {name}, but only lora_A and lora_B are supported"
            raise InvalidRequestError(param, problem)
        module, letter = match.groups()
        modules.setdefault(module, {})[letter] = tensor
    pairs = {}
    for module, matrices in modules.items():
        if len(matrices) == 1:
            [letter] = matrices
            raise InvalidRequestError(param, f"has only lora_{letter} for {module}")
        try:
            scale = _scale(config, module, rank=len(matrices["A"]))
        except (AttributeError, KeyError, TypeError, re.error):
            raise InvalidRequestError(param, "has no valid lora_alpha in its config") from None
        pairs[projection_name(module)] = (matrices["A"], matrices["B"] * np.float32(scale))
    return Adapter.of(pairs, param)


def _check_config(config: Mapping[str, Any], param: str) -> None:
    kind = config.get("peft_type", "LORA")
    if kind != "LORA":
        raise InvalidRequestError(param, f"has peft_type {kind}, but only LORA is supported")
    for option in _UNSUPPORTED:
        if config.get(option):
            raise InvalidRequestError(param, f"has {option}, which is not supported")
    init = str(config.get("init_lora_weights"))
    if init.lower().startswith(_CHANGES_THE_BASE):
        problem = f"has init_lora_weights {init!r}, which changes the base model; convert it first"
        raise InvalidRequestError(param, problem)


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    """As PEFT computes it: the first pattern that matches the module overrides `lora_alpha`."""
    alpha = config["lora_alpha"]
    for pattern, own_alpha in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            alpha = own_alpha
            break
    divisor = rank**0.5 if config.get("use_rslora") else rank
    return float(alpha / divisor)
