"""Where an update's weights lie. They travel beside a command, which only names the place."""

from dataclasses import dataclass
from typing import Any

Place = tuple[str, list[int], int]  # a tensor's dtype, shape and offset


@dataclass(frozen=True, slots=True)
class WeightFiles:
    paths: list[str]


@dataclass(frozen=True, slots=True)
class SharedWeights:
    """Tensors that lie end to end in memory that other processes can map."""

    path: str
    index: dict[str, Place]  # by name


@dataclass(frozen=True, slots=True)
class LocalWeights:
    """For one rank in the caller's process. An update empties `tensors`."""

    tensors: dict[str, Any]


StagedWeights = WeightFiles | SharedWeights | LocalWeights
