"""Holds an update's weights, whole and unchanging, until every rank has checked and read them."""

import math
import mmap
import os
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, assert_never

import torch
from torch import Tensor

from octavo.engine.errors import ConfigError
from octavo.engine.loading.checkpoint import StoredTensor, open_checkpoint
from octavo.engine.loading.source import files_of_update
from octavo.engine.staged_weights import LocalWeights, SharedWeights, StagedWeights, WeightFiles

WeightSource = str | os.PathLike[str] | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

_ALIGNMENT = 64


@contextmanager
def staged(source: WeightSource, *, is_shared: bool) -> Iterator[StagedWeights]:
    """If `is_shared`, other processes will read them, and the caller may run meanwhile."""
    if isinstance(source, str | os.PathLike):
        yield WeightFiles([str(path) for path in files_of_update(os.fspath(source))])
    elif is_shared:
        # It has no name to leave behind after a crash, and no container's /dev/shm limits it.
        with open(os.memfd_create("octavo-weights"), "r+b") as file:
            yield _share(_named_tensors(source), file)
    elif isinstance(source, Collection):
        yield LocalWeights(dict(_named_tensors(source)))
    else:  # a generator may fill the same buffer again, or free what it has gathered
        yield LocalWeights({name: _copy_of(tensor) for name, tensor in _named_tensors(source)})


def open_staged(weights: StagedWeights) -> Mapping[str, StoredTensor]:
    match weights:
        case WeightFiles(paths):
            return open_checkpoint(map(Path, paths))
        case SharedWeights(path, index):
            memory = torch.from_file(path, True, os.path.getsize(path), dtype=torch.uint8)
            return {name: _view(memory, *entry) for name, entry in index.items()}
        case LocalWeights(tensors):
            return tensors
    assert_never(weights)


def _named_tensors(source: Any) -> Iterator[tuple[str, Tensor]]:
    expected = "weights must be a folder, or pairs of a name and a tensor"
    if not isinstance(source, Iterable):
        raise ConfigError(f"{expected}, got {reprlib.repr(source)}")
    names = set()
    for pair in source.items() if isinstance(source, Mapping) else source:
        match pair:
            case (str(name), Tensor() as tensor):
                if name in names:
                    raise ConfigError(f"the update has the weight {name} twice")
                names.add(name)
                yield name, _with_values(name, tensor)
            case _:
                raise ConfigError(f"{expected}, but one is {reprlib.repr(pair)}")


def _with_values(name: str, tensor: Tensor) -> Tensor:
    """Whatever could not be read later must be refused before the first write."""
    if hasattr(tensor, "full_tensor"):
        raise ConfigError(f"the weight {name} is sharded; gather it with full_tensor()")
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    if tensor.is_meta or not is_dense or (tensor.numel() and not tensor.untyped_storage().size()):
        raise ConfigError(f"the weight {name} is not a dense tensor that holds its values")
    return tensor.detach()


def _copy_of(tensor: Tensor) -> Tensor:
    """In a mapping of its own, so that its memory is given back as soon as it has been written."""
    memory = mmap.mmap(-1, max(tensor.nbytes, 1), mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    as_bytes = torch.frombuffer(memory, dtype=torch.uint8)[: tensor.nbytes]
    return as_bytes.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _share(tensors: Iterable[tuple[str, Tensor]], file: BinaryIO) -> SharedWeights:
    index = {}
    offsets: dict[int, int] = {}  # by address
    for name, tensor in tensors:
        content = tensor.cpu().contiguous().view(-1).view(torch.uint8)
        offset = offsets.get(tensor.data_ptr())
        if offset is None or not _holds(file, offset, content):
            offset = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            file.write(content.numpy().data)
            file.flush()
        offsets[tensor.data_ptr()] = offset
        index[name] = (str(tensor.dtype).removeprefix("torch."), list(tensor.shape), offset)
    return SharedWeights(f"/proc/{os.getpid()}/fd/{file.fileno()}", index)


def _holds(file: BinaryIO, offset: int, content: Tensor) -> bool:
    """Tied weights have one address, and are stored once. But so does a buffer that is reused."""
    if not 0 < offset + len(content) <= file.tell():
        return False
    memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
    return torch.equal(memory[offset : offset + len(content)], content)


def _view(memory: Tensor, dtype_name: str, shape: list[int], offset: int) -> Tensor:
    dtype: torch.dtype = getattr(torch, dtype_name)
    content = memory[offset : offset + math.prod(shape) * dtype.itemsize]
    return content.view(dtype).view(shape)
