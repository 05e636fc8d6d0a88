"""What the Python API takes and returns for pooling, under vLLM's names."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar, get_args

import numpy as np

from octavo.engine.errors import InvalidRequestError
from octavo.engine.pooling import PoolingTask
from octavo.text.segments import Side

T = TypeVar("T")


@dataclass(kw_only=True)
class PoolingParams:
    """Described in docs/pooling.md. None is the model's own way."""

    use_activation: bool | None = None
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None  # -1 is max_model_len
    truncation_side: Side = "right"
    task: PoolingTask | None = None

    def __post_init__(self) -> None:
        choices = {
            "use_activation": (None, True, False),
            "truncation_side": get_args(Side),
            "task": (None, *get_args(PoolingTask)),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise InvalidRequestError(name, f"must be one of {', '.join(map(str, allowed))}")
        for name, lowest in {"dimensions": 1, "truncate_prompt_tokens": -1}.items():
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value == 0 or value < lowest):
                raise InvalidRequestError(name, f"must be a positive integer, got {value!r:.40}")


@dataclass(eq=False)
class PoolingOutput:
    data: np.ndarray  # float32: [width], or [tokens, width]


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[T]):
    request_id: str
    outputs: T
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True
    error: str | None = None  # its numbers are NaN then
    weight_version: str | None = field(default=None, compare=False)


def as_embedding(data: np.ndarray) -> EmbeddingOutput:
    return EmbeddingOutput(data.tolist())


def as_classification(data: np.ndarray) -> ClassificationOutput:
    return ClassificationOutput(data.tolist())


def as_score(data: np.ndarray) -> ScoringOutput:
    return ScoringOutput(data.item())
