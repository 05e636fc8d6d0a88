"""The tensors in a checkpoint's files, by name."""

import json
import math
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from octavo.engine.errors import ConfigError

Shard = tuple[slice, ...]

ALL = slice(None)
_COMMON_TYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


class StoredTensor(Protocol):
    """A tensor whose values need not be read yet. A plain `Tensor` is one too."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, shard: Shard, /) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class FileTensor:
    """Implements `StoredTensor` for a tensor in a safetensors file."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int  # in the file

    def __getitem__(self, shard: Shard) -> Tensor:
        """`safe_open` would parse the header for every read, and with experts it has megabytes."""
        if not shard:
            return self._read(0, self.shape)
        rows = range(self.shape[0])[shard[0]]
        row_shape = self.shape[1:]
        values = self._read(rows.start * math.prod(row_shape), (len(rows), *row_shape))
        return values[ALL, *shard[1:]]

    def _read(self, start: int, shape: tuple[int, ...]) -> Tensor:
        values = torch.empty(shape, dtype=self.dtype)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start * self.dtype.itemsize)
                num_bytes = file.readinto(values.view(-1).view(torch.uint8).numpy().data)
        except OSError as error:
            raise ConfigError(f"{self.path} cannot be read: {error.strerror}") from None
        if num_bytes < values.nbytes:
            raise ConfigError(f"{self.path} was cut short while it was being read")
        return values


def open_checkpoint(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    """Reads no values, except from a `.bin` file that is too old to be mapped."""
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        if path.suffix == ".bin":
            tensors.update(open_pickle(path))
        else:
            tensors.update(_open_safetensors(path))
    return tensors


def _open_safetensors(path: Path) -> dict[str, FileTensor]:
    tensors = {}
    try:
        with safe_open(path, "pt") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            for name in checked.keys():  # noqa: SIM118 (the file is not iterable)
                entry = header[name]
                # A header has only the format's code for a type. Rare ones are asked of the tensor.
                dtype = _COMMON_TYPES.get(entry["dtype"]) or checked.get_tensor(name).dtype
                offset = file.tell() + entry["data_offsets"][0]
                tensors[name] = FileTensor(path, name, tuple(entry["shape"]), dtype, offset)
    except SafetensorError as error:
        raise ConfigError(f"{path} is damaged or not a safetensors file: {error}") from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror or error}") from None
    return tensors


def open_pickle(path: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        tensors = {name: tensor.detach() for name, tensor in content.items()}
    except Exception:  # torch's own message would suggest turning `weights_only` off
        raise ConfigError(f"{path} is damaged, or holds more than tensors") from None
    return {name: with_values(name, tensor) for name, tensor in tensors.items()}


def with_values(name: str, tensor: Tensor) -> Tensor:
    """Whatever could not be read later must be refused before the first write."""
    if hasattr(tensor, "full_tensor"):
        raise ConfigError(f"the weight {name} is sharded; gather it with full_tensor()")
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    if tensor.is_meta or not is_dense or (tensor.numel() and not tensor.untyped_storage().size()):
        raise ConfigError(f"the weight {name} is not a dense tensor that holds its values")
    return tensor.detach()
