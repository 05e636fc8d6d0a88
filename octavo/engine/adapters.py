"""LoRA adapters as plain data, known by their content and never by a name."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from hashlib import blake2b

import numpy as np

from octavo.engine.errors import InvalidRequestError

_LAYER = re.compile(r"\.(0|[1-9]\d{0,5})\.")


def projection_name(module: str) -> str:
    """The checkpoints of GPT-2, OPT and encoders come with and without their roots."""
    module = re.sub(r"^(bert|distilbert|mpnet|roberta)\.", "", module)
    return re.sub(r"^transformer\.|^model\.(?=decoder\.)", "", module)


def split_layer(projection: str) -> tuple[str, int]:
    """`h.3.mlp.c_fc` is layer 3 of the family `h.{}.mlp.c_fc`."""
    match = _LAYER.search(projection)
    if match is None:
        return projection, 0
    return _LAYER.sub(".{}.", projection, count=1), int(match[1])


@dataclass(frozen=True, slots=True)
class Adapter:
    """A projection's output gains `x @ a.T @ b.T`. The scale is already in `b`."""

    digest: str
    num_bytes: int
    rank: int  # the largest
    shapes: dict[str, list[int]]  # by family: the layers it needs; the last's inputs, outputs
    weights: dict[str, list[np.ndarray]] | None  # by projection: a [rank, in] and b [out, rank]

    @staticmethod
    def of(pairs: Mapping[str, tuple[np.ndarray, np.ndarray]], param: str) -> "Adapter":
        if not pairs:
            raise InvalidRequestError(param, "has no LoRA weights")
        hasher = blake2b(digest_size=16)
        weights: dict[str, list[np.ndarray]] = {}
        shapes: dict[str, list[int]] = {}
        for name in sorted(pairs):
            a, b = _checked_pair(name, pairs[name], param)
            weights[name] = [a, b]
            family, layer = split_layer(name)
            shapes[family] = max(shapes.get(family, []), [layer + 1, a.shape[1], b.shape[0]])
            for part in (f"{name} {a.shape} {b.shape}".encode(), a.data, b.data):
                hasher.update(part)
        num_bytes = sum(a.nbytes + b.nbytes for a, b in weights.values())
        rank = max(len(a) for a, _ in weights.values())
        return Adapter(hasher.hexdigest(), num_bytes, rank, shapes, weights)

    def widths(self) -> dict[str, list[int]]:
        """Each projection's inputs and outputs; without weights, only each family's last."""
        if self.weights is None:
            return {
                family.replace("{}", str(num_layers - 1)): widths
                for family, (num_layers, *widths) in self.shapes.items()
            }
        return {name: [a.shape[1], len(b)] for name, (a, b) in self.weights.items()}

    def without_weights(self) -> "Adapter":
        """For a receiver that already has the weights under this digest."""
        return replace(self, weights=None)


def _checked_pair(
    name: str, pair: tuple[np.ndarray, np.ndarray], param: str
) -> tuple[np.ndarray, np.ndarray]:
    a, b = (np.ascontiguousarray(matrix, np.float32) for matrix in pair)
    if not (a.ndim == b.ndim == 2 and 0 < len(a) == b.shape[1]):
        raise InvalidRequestError(param, f"has shapes {a.shape} and {b.shape} for {name}")
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise InvalidRequestError(param, f"has values that are not finite in {name}")
    return a, b


class AdapterCache:
    """An LRU cache. Two that are used in the same order hold the same adapters."""

    def __init__(self, max_bytes: int) -> None:
        self._spare_bytes = max_bytes
        self._adapters: OrderedDict[str, Adapter] = OrderedDict()

    def __contains__(self, adapter: Adapter) -> bool:
        return adapter.digest in self._adapters

    def use(self, adapter: Adapter) -> Adapter:
        """Returns the stored adapter, which may have the weights that `adapter` lacks."""
        if adapter not in self:
            self._spare_bytes -= adapter.num_bytes
            while self._spare_bytes < 0 and self._adapters:
                _, evicted = self._adapters.popitem(last=False)
                self._spare_bytes += evicted.num_bytes
            self._adapters[adapter.digest] = adapter
        self._adapters.move_to_end(adapter.digest)
        return self._adapters[adapter.digest]
