"""LoRA adapters as PEFT saves them. No torch, so that a gateway can read them."""

import json
import math
import os
import re
import reprlib
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from octavo.engine.adapters import Adapter, projection_name
from octavo.engine.children import start_module
from octavo.engine.errors import ConfigError, InvalidRequestError
from octavo.engine.loading import adapter_format
from octavo.engine.loading.files import ModelFiles, read_json
from octavo.engine.loading.names import VALUE_HEADS, in_text_model, is_vision

_LORA_MATRIX = re.compile(r"(.+)\.lora_([AB])\.weight")
_HEADS = ("lm_head", "embed_out")
_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_WAY_OUT = "To run this adapter, name its folder as the model, which merges it"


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
    try:
        return _from_peft(tensors, request.lora_config, param)
    except ConfigError as error:
        raise InvalidRequestError(param, f"cannot be loaded: {error}") from None


def load_adapter(location: str, param: str, *, for_client: bool = False) -> Adapter:
    """Files that have been written again are read again.

    A server's client gets the hub's latest commit, and cannot make the server read a pickle.
    """
    try:
        is_folder = os.path.isdir(os.path.expanduser(location))
        find = _find_files if is_folder or for_client else _find_on_hub
        config, weights = find(location)
        if for_client and weights.suffix == ".bin":
            raise ConfigError(f"{weights.name} is a pickle; save the adapter as safetensors")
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


def _find_files(location: str) -> tuple[Path, Path]:
    files = ModelFiles(location)
    config = files.find(adapter_format.CONFIG_FILE)
    if config is None:
        raise ConfigError(f"{location!r} has no {adapter_format.CONFIG_FILE}")
    return config, files.adapter_weights()


_find_on_hub = lru_cache(maxsize=1024)(_find_files)  # or each request would ask the hub


@lru_cache(maxsize=16)
def _read(config: Path, weights: Path, stamps: object, param: str) -> Adapter:
    """`stamps` is only part of the cache's key."""
    read = _pickled_tensors if weights.suffix == ".bin" else _tensors
    return _from_peft(dict(read(weights, param)), read_json(config), param)


def _pickled_tensors(path: Path, param: str) -> Iterator[tuple[str, np.ndarray]]:
    """Only torch can read them, so a child process does."""
    with tempfile.TemporaryDirectory(prefix="octavo-adapter-") as folder:
        converted = Path(folder, "adapter.safetensors")
        paths = json.dumps([str(path), str(converted)])
        child = start_module("octavo.engine.loading.pickles", paths, stdout=subprocess.PIPE)
        problem, _ = child.communicate()
        if child.returncode:
            raise ConfigError(os.fsdecode(problem).strip() or f"{path} could not be read")
        yield from _tensors(converted, param)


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
    adapter_format.check_config(config)
    if config.get("use_dora"):
        raise ConfigError(f"use_dora cannot be applied per request. {_WAY_OUT}")
    pairs = {}
    for module, matrices in _matrices_by_module(tensors).items():
        if len(matrices) == 1:
            [letter] = matrices
            raise ConfigError(f"the adapter has only lora_{letter} for {module}")
        scale = adapter_format.scale(config, module, rank=len(matrices["A"]))
        name = projection_name(in_text_model(module))
        pairs[name] = (matrices["A"], matrices["B"] * np.float32(scale))
    return Adapter.of(pairs, param)


def _matrices_by_module(tensors: Mapping[str, np.ndarray]) -> dict[str, dict[str, np.ndarray]]:
    """Each module's "A" and "B"."""
    modules: dict[str, dict[str, np.ndarray]] = {}
    for stored_name, tensor in tensors.items():
        name = adapter_format.tensor_name(stored_name)
        if name.startswith(VALUE_HEADS) or is_vision(name):
            continue
        match = _LORA_MATRIX.fullmatch(name)
        if match is None or in_text_model(match[1]) in _HEADS:
            raise ConfigError(
                f"the adapter has {name}, but a request can apply only lora_A and lora_B, inside"
                f" the model's blocks. {_WAY_OUT}"
            )
        if tensor.ndim != 2 or not tensor.size:
            raise ConfigError(f"the adapter's {name} has shape {tensor.shape}")
        module, letter = match.groups()
        modules.setdefault(module, {})[letter] = tensor
    return modules
