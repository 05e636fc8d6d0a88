"""All that a model sees of a step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from octavo.kernels.interface import KVCache, PagedLayout, SharedPrefixes
from octavo.kernels.recurrence import RecurrentState, ScanLayout


@dataclass(frozen=True, slots=True)
class PagedCache:
    """Where one layer keeps its KV. Layers of different cache groups may share the same tensors."""

    kv: KVCache
    group: int  # whose block table it uses
    cross: "PagedCache | None" = None  # the same, for its cross-attention


LayerCache = PagedCache | RecurrentState


@dataclass(frozen=True)
class Batch:
    """The spans of one step, laid end to end.

    Cache groups are an axis of the tensors, so that more of them cost no more copies.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [groups, tokens], where each token's KV goes, or -1
    query_starts: Tensor  # [spans + 1]
    kv_lengths: Tensor  # [groups, spans]
    block_tables: Tensor  # [groups, spans, blocks]
    max_query_length: int
    adapter_slots: Tensor | None = None  # [tokens], or -1; None if no token has an adapter
    virtual: tuple[Tensor, Tensor] | None = None  # where token ids are -1, and their embeddings
    shared_prefixes: Tensor | None = None  # [groups, 3, spans + 1], the fields of `SharedPrefixes`
    # Tokens whose KV other sequences need too: [copies] of them, and [groups, copies] slots, or -1.
    copies: tuple[Tensor, Tensor] | None = None
    # If the model has recurrent layers: [spans] and [tokens] slots, as in `ScanLayout`.
    state_sources: Tensor | None = None
    state_targets: Tensor | None = None
    token_types: Tensor | None = None  # [tokens], for an encoder: 1 in the second text of a pair

    @cached_property
    def num_unpadded(self) -> Tensor:
        """[1]. The tokens after these belong to no span."""
        return self.query_starts[-1:]

    @cached_property
    def group_slots(self) -> tuple[Tensor, ...]:
        return self.slots.unbind()

    @cached_property
    def group_layouts(self) -> list[PagedLayout]:
        layouts = []
        for group, tables in enumerate(self.block_tables):
            shared = None
            if self.shared_prefixes is not None:
                members, starts, lengths = self.shared_prefixes[group]
                shared = SharedPrefixes(members[:-1], starts, lengths[:-1])
            kv_lengths = self.kv_lengths[group]
            longest = self.max_query_length
            layouts.append(PagedLayout(self.query_starts, kv_lengths, tables, longest, shared))
        return layouts

    @cached_property
    def scan_layout(self) -> ScanLayout:
        assert self.state_sources is not None
        assert self.state_targets is not None
        slots = (self.state_sources, self.state_targets)
        return ScanLayout(self.query_starts, *slots, self.max_query_length)


Layer = Callable[[Tensor], Tensor]
Sublayer = Callable[[Tensor, Batch], Tensor]
