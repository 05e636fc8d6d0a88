"""Token ids to vectors."""

from dataclasses import dataclass

from torch import Tensor

from octavo.engine.layers.batch import Batch, Layer


@dataclass(frozen=True, slots=True)
class TokenEmbedding:
    rows: Layer

    def __call__(self, batch: Batch) -> Tensor:
        if batch.virtual is None:
            return self.rows(batch.token_ids)
        places, embeddings = batch.virtual
        x = self.rows(batch.token_ids.clamp(min=0))
        x[places] = embeddings.to(x.dtype)
        return x


def scaled(layer: Layer, scale: float) -> Layer:
    return lambda x: layer(x) * scale


def no_head(hidden: Tensor) -> Tensor:
    """In place of the output head. `Limits` refuses every request that would reach it."""
    raise AssertionError("this model only pools")
