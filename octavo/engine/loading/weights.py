"""Tensors by name: from a checkpoint's files, or random ones of the right shape."""

import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from octavo.engine.errors import ConfigError

Part = tuple[slice, ...]
WHOLE: Part = (slice(None),)


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int, part: Part = WHOLE) -> Tensor:
        """Part of a tensor of `shape`, on the model's device, in the type it was stored in."""

    def check_all_read(self, unneeded: str) -> None:
        """Refuse a checkpoint with tensors that were not read and do not match `unneeded`."""


class Checkpoint:
    def __init__(self, paths: Iterable[Path], device: torch.device) -> None:
        self._device = device
        self._paths: dict[str, Path] = {}
        self._pickled: dict[str, Tensor] = {}
        for path in paths:
            if path.suffix == ".bin":
                self._pickled |= (tensors := _load_pickled(path))
                self._paths |= dict.fromkeys(tensors, path)
                continue
            try:
                with safe_open(path, "pt") as file:
                    self._paths |= dict.fromkeys(file.keys(), path)
            except SafetensorError as error:
                raise ConfigError(f"{path} is damaged or not a safetensors file: {error}") from None
        self._unread = set(self._paths)

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def read(self, name: str, *shape: int, part: Part = WHOLE) -> Tensor:
        if name not in self._paths:
            raise ConfigError(f"the checkpoint lacks the weight {name}")
        with self._opened(name) as (stored, found):
            if found != shape:
                raise ConfigError(
                    f"the weight {name} has shape {found}, but the config says {shape}"
                )
            tensor: Tensor = stored[part].to(self._device, copy=True).contiguous()
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise ConfigError(f"the weight {name} is {tensor.dtype}; quantization is not supported")
        self._unread.discard(name)
        return tensor

    def check_all_read(self, unneeded: str) -> None:
        if extra := sorted(name for name in self._unread if not re.search(unneeded, name)):
            more = f" and {len(extra) - 3} more" if len(extra) > 3 else ""
            raise ConfigError(
                f"the checkpoint has unexpected weights: {', '.join(extra[:3])}{more}"
            )
        self._pickled.clear()

    @contextmanager
    def _opened(self, name: str) -> Iterator[tuple[Any, tuple[int, ...]]]:
        if name in self._pickled:
            yield self._pickled[name], tuple(self._pickled[name].shape)
            return
        # A mapping of its own, so that the file's pages do not stay resident.
        with safe_open(self._paths[name], "pt") as file:
            stored = file.get_slice(name)
            yield stored, tuple(stored.get_shape())


def _load_pickled(path: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {name: tensor.detach() for name, tensor in content.items()}
    except Exception:  # its own message would suggest turning `weights_only` off
        raise ConfigError(f"{path} is damaged, or holds more than tensors") from None


class RandomWeights:
    """For benchmarks. A name always gives the same values on the same device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._generator = torch.Generator(device)

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, *shape: int, part: Part = WHOLE) -> Tensor:
        generator = self._generator.manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(shape, generator=generator, device=generator.device).mul_(0.02)
        is_norm = len(shape) == 1 and name.endswith("weight")
        return values.add_(float(is_norm))[part].to(self._dtype, copy=True)

    def check_all_read(self, unneeded: str) -> None:
        pass
