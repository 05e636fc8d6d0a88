"""All that a model sees of a step."""

from dataclasses import dataclass

from torch import Tensor

from octavo.kernels.interface import KVCache, PagedLayout


@dataclass(frozen=True, slots=True)
class LayerCache:
    """Where one layer keeps its KV. Layers of different cache groups may share the same tensors."""

    kv: KVCache
    group: int  # whose block table it uses
    cross: "LayerCache | None" = None  # the same, for its cross-attention


@dataclass(frozen=True, slots=True)
class Batch:
    """The spans of one step, laid end to end."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens], where each token's KV goes, or -1
    layout: PagedLayout
    cross_layout: PagedLayout | None = None  # the same queries, over the encoder's blocks
    adapter_slots: Tensor | None = None  # [tokens], or -1; None if no token has an adapter
    virtual: tuple[Tensor, Tensor] | None = None  # where token ids are -1, and their embeddings
