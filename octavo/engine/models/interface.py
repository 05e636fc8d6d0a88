"""What the runtime needs from a model."""

from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from octavo.engine.layers.batch import Batch, Layer, LayerCache
from octavo.engine.layers.blocks import Block
from octavo.engine.layers.embedding import TokenEmbedding
from octavo.engine.layers.predictor import Predictor
from octavo.engine.loading.builder import LayerBuilder
from octavo.engine.loading.names import Naming


class Decoder(Protocol):
    @property
    def blocks(self) -> list[Block]:
        """Their attention layers determine the model's cache groups."""


class Model(Protocol):
    heads: int  # on this rank
    kv_heads: int  # on this rank
    head_dim: int
    max_length: int
    head: Layer  # to float32 logits; the runtime applies it only where they are read

    @property
    def decoder(self) -> Decoder: ...

    def forward(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        """Final hidden states, [tokens, hidden]. There is a cache for each decoder layer."""


class ModelClass(Protocol):
    naming: Naming

    def __call__(self, config: Any, build: LayerBuilder, max_length: int | None) -> Model:
        """`config` has the attributes of transformers'; `max_length` is the user's, if any."""


@runtime_checkable
class Encoder(Protocol):
    """What an encoder-decoder model has besides."""

    def encode(self, batch: Batch, caches: list[LayerCache]) -> None:
        """Run whole inputs, and leave each decoder layer's cross-attention KV in their slots."""


@runtime_checkable
class Predicting(Protocol):
    """What a model has besides, if its checkpoints may come with an MTP layer."""

    embed: TokenEmbedding

    def predictor(self, build: LayerBuilder) -> Predictor:
        """It shares the model's embedding and head."""
