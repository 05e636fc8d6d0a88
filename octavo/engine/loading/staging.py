"""Holds an update's weights, whole and unchanging, until every rank has checked and read them."""

import math
import mmap
import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import GeneratorType
from typing import Any, BinaryIO, TypeVar, assert_never

import torch
from torch import Tensor

from octavo.engine.errors import ConfigError
from octavo.engine.loading.checkpoint import StoredTensor, open_checkpoint, with_values
from octavo.engine.loading.source import files_of_update
from octavo.engine.staged_weights import (
    LocalWeights,
    Place,
    SharedWeights,
    StagedWeights,
    WeightFiles,
)

T = TypeVar("T")

WeightSource = str | os.PathLike[str] | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

_ALIGNMENT = 64
_NAMED_PARAMETERS = torch.nn.Module.named_parameters.__code__


@contextmanager
def staged(source: WeightSource, *, is_shared: bool) -> Iterator[StagedWeights]:
    """If `is_shared`, other processes will read them, and the caller may run meanwhile."""
    if isinstance(source, str | os.PathLike):
        yield WeightFiles([str(path) for path in files_of_update(os.fspath(source))])
    elif is_shared:
        # It has no name to leave behind after a crash, and no container's /dev/shm limits it.
        with open(os.memfd_create("octavo-weights"), "r+b") as file:
            yield _share(_named_tensors(source), file)
    elif _holds_all_at_once(source):
        yield LocalWeights(dict(_named_tensors(source)))
    else:
        yield LocalWeights(_copied_once(_named_tensors(source), _copy_of, lambda copy: copy))


def open_staged(weights: StagedWeights) -> Mapping[str, StoredTensor]:
    match weights:
        case WeightFiles(paths):
            return open_checkpoint(map(Path, paths))
        case SharedWeights(path, index):
            memory = _mapped(path)
            return {name: _view(memory, place) for name, place in index.items()}
        case LocalWeights(tensors):
            return tensors
    assert_never(weights)


def _holds_all_at_once(source: object) -> bool:
    """Any other generator may fill the same buffer again, or free what it has gathered."""
    is_torchs = isinstance(source, GeneratorType) and source.gi_code is _NAMED_PARAMETERS
    return is_torchs or isinstance(source, Collection)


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
                yield name, with_values(name, tensor)
            case _:
                raise ConfigError(f"{expected}, but one is {reprlib.repr(pair)}")


def _copied_once(
    tensors: Iterable[tuple[str, Tensor]], copy: Callable[[Tensor], T], read: Callable[[T], Tensor]
) -> dict[str, T]:
    """Tied weights have one address, and get one copy. A reused buffer has one address too."""

    def are_equal(earlier: Tensor, tensor: Tensor) -> bool:
        return earlier.dtype == tensor.dtype and torch.equal(earlier, tensor.cpu())

    copies = {}
    by_address: dict[int, T] = {}
    for name, tensor in tensors:
        address = tensor.data_ptr()
        if address not in by_address or not are_equal(read(by_address[address]), tensor):
            by_address[address] = copy(tensor)
        copies[name] = by_address[address]
    return copies


def _copy_of(tensor: Tensor) -> Tensor:
    """In a mapping of its own, so that its memory is given back as soon as it has been written."""
    memory = mmap.mmap(-1, max(tensor.nbytes, 1), mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    as_bytes = torch.frombuffer(memory, dtype=torch.uint8)[: tensor.nbytes]
    return as_bytes.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _share(tensors: Iterable[tuple[str, Tensor]], file: BinaryIO) -> SharedWeights:
    def append(tensor: Tensor) -> Place:
        offset = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
        file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        file.truncate()  # it flushes, and even an empty tensor lies inside the file
        return str(tensor.dtype).removeprefix("torch."), list(tensor.shape), offset

    def read(place: Place) -> Tensor:
        return _view(_mapped(path), place)

    path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
    return SharedWeights(path, _copied_once(tensors, append, read))


def _mapped(path: str) -> Tensor:
    return torch.from_file(path, shared=True, size=os.path.getsize(path), dtype=torch.uint8)


def _view(memory: Tensor, place: Place) -> Tensor:
    dtype_name, shape, offset = place
    dtype: torch.dtype = getattr(torch, dtype_name)
    content = memory[offset : offset + math.prod(shape) * dtype.itemsize]
    return content.view(dtype).view(shape)
