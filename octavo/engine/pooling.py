"""Pooling as plain data: what a model offers, and what a request reads of it."""

from dataclasses import dataclass, field
from typing import Literal

PoolingTask = Literal["embed", "classify", "token_embed", "token_classify"]
PoolingType = Literal["last", "cls", "mean", "max"]
PoolingActivation = Literal["normalize", "softmax", "sigmoid", "none"]


@dataclass(frozen=True, slots=True)
class DenseModule:
    """A layer of sentence-transformers, after the pooling."""

    folder: str
    inputs: int
    outputs: int
    has_bias: bool
    has_tanh: bool


@dataclass(frozen=True, slots=True)
class PoolerSpec:
    tasks: list[PoolingTask]  # the first is the default
    pooling_type: PoolingType
    activation: PoolingActivation
    width: int  # of a pooled output
    is_encoder: bool  # every token attends to all others
    use_activation: bool = True  # unless a request says
    may_generate: bool = False  # too, if its checkpoint has the head for it
    labels: list[str] = field(default_factory=list)
    dense: list[DenseModule] = field(default_factory=list)
    pad_token_id: int | None = None  # a head reads the last token that is not this one
    dimensions: list[int] | None = None  # that a Matryoshka model may be cut to; empty for any
    max_length: int | None = None  # of an input, unless `max_model_len` is set
    prefix: str = ""  # of every text
    lowercases: bool = False


@dataclass(frozen=True, slots=True)
class Readout:
    """The positions whose final hidden states a request pools, or gets one by one."""

    start: int
    end: int
    per_token: bool = False
    second_segment: int = 0  # where token type 1 begins, if it does
