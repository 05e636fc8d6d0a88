"""The tensors of one quantized module. Each is checked as it is taken, and read only later."""

import math
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from octavo.engine.errors import ConfigError
from octavo.engine.loading.checkpoint import StoredTensor
from octavo.engine.loading.formats.quantized import Plane
from octavo.engine.loading.views import read_whole
from octavo.kernels.packing import split_nibbles

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int32, torch.int64)

Convert = Callable[[Tensor], Tensor]


class Parts:
    """They are named by what follows the module's name."""

    def __init__(self, module: str, tensors: Mapping[str, StoredTensor]) -> None:
        self.module = module
        self.taken: set[str] = set()  # by their full names
        self._tensors = tensors

    def __contains__(self, part: str) -> bool:
        return f"{self.module}.{part}" in self._tensors

    def matrix(self, part: str, dtype: torch.dtype) -> StoredTensor:
        """Of any shape. The weight's follows from it, and the model checks that."""
        stored = self._take(part, [dtype])
        if len(stored.shape) != 2 or 0 in stored.shape:
            raise self.error(part, f"has shape {tuple(stored.shape)}, and is no matrix")
        return stored

    def take(
        self, part: str, dtypes: Collection[torch.dtype], *shape: int, squeezed: bool = False
    ) -> StoredTensor:
        """If `squeezed`, axes of length 1 do not count: formats differ in which they keep."""
        stored = self._take(part, dtypes)
        found = tuple(stored.shape)
        if found != shape and not (squeezed and _squeeze(found) == _squeeze(shape)):
            raise self.error(part, f"has shape {found}, but quantization_config implies {shape}")
        return stored

    def words(self, part: str, rows: int, columns: int, bits: int) -> StoredTensor:
        """int32, each row of which holds `columns` codes."""
        return self.take(part, [torch.int32], rows, words_for(columns, bits))

    def error(self, part: str, problem: str) -> ConfigError:
        return ConfigError(f"the weight {self.module}.{part} {problem}")

    def _take(self, part: str, dtypes: Collection[torch.dtype]) -> StoredTensor:
        name = f"{self.module}.{part}"
        if name not in self._tensors:
            raise ConfigError(f"the checkpoint lacks the weight {name}")
        stored = self._tensors[name]
        if stored.dtype not in dtypes:
            expected = " or ".join(map(str, dtypes))
            raise self.error(part, f"is {stored.dtype}, but quantization_config implies {expected}")
        self.taken.add(name)
        return stored


def words_for(count: int, bits: int) -> int:
    return math.ceil(count * bits / 32)


def plane_of(stored: StoredTensor) -> Plane:
    return lambda rows, columns: stored[rows, columns]


def transposed(plane: Plane) -> Plane:
    return lambda rows, columns: plane(columns, rows).T


def converted(plane: Plane, convert: Convert) -> Plane:
    return lambda rows, columns: convert(plane(rows, columns))


def by_block(stored: StoredTensor, block_rows: int, num_groups: int) -> Plane:
    """Each row gets its block's values, since fused products and ranks may cut a block."""

    def read(rows: slice, groups: slice) -> Tensor:
        blocks = torch.arange(rows.start, rows.stop) // block_rows
        return read_whole(stored).reshape(-1, num_groups)[blocks, groups]

    return read


def unpacked(words: Plane, bits: int, word_bits: int = 32, order: list[int] | None = None) -> Plane:
    """The codes in each row of words, from the low bits on, or else those at `order` in a word."""
    per_word = word_bits // bits

    def read(rows: slice, columns: slice) -> Tensor:
        first_word, skipped = divmod(columns.start, per_word)
        stored = words(rows, slice(first_word, math.ceil(columns.stop / per_word)))
        codes = stored.contiguous().view(-1).view(torch.uint8).view(len(stored), -1)
        if bits == 4:
            codes = split_nibbles(codes)
        if order is not None:
            codes = codes.unflatten(1, (-1, per_word))[:, :, order].flatten(1)
        return codes.narrow(1, skipped, columns.stop - columns.start)

    return read


def _squeeze(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
