"""A multi-token prediction (MTP) layer, which drafts the token after the next one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.engine.layers.batch import Batch, Layer, LayerCache
from octavo.engine.layers.blocks import Stack
from octavo.engine.layers.norms import AddNorm


@dataclass(frozen=True, slots=True)
class Predictor:
    embedding_norm: AddNorm
    hidden_norm: AddNorm
    join: Layer
    decoder: Stack

    def __call__(
        self, hidden: Tensor, following: Tensor, batch: Batch, caches: list[LayerCache]
    ) -> Tensor:
        """`following` embeds each position's next token. Returns hidden states for those tokens."""
        both = [self.embedding_norm.alone(following), self.hidden_norm.alone(hidden)]
        return self.decoder(self.join(torch.cat(both, dim=1).to(hidden.dtype)), batch, caches)
