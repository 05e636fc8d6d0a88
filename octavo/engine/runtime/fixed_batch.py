"""A batch whose tensors never move, for work that is recorded with their addresses."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from octavo.engine.layers.batch import Batch
from octavo.engine.runtime.rows import BatchShape, Rows
from octavo.engine.runtime.shared_prefixes import MIN_SPANS
from octavo.engine.step import Spans, StepPlan

_TENSORS = (
    "token_ids",
    "positions",
    "slots",
    "query_starts",
    "kv_lengths",
    "block_tables",
    "adapter_slots",
    "shared_prefixes",
    "state_sources",
    "state_targets",
    "token_types",
)


class FixedBatch:
    """Every shape uses the front of the same buffers, which hold padding at first."""

    def __init__(self, rows: Rows, largest: BatchShape) -> None:
        self._rows = rows
        padding = rows.batch(Spans.of([]), largest)
        tables = padding.block_tables
        widest_tables = F.pad(tables, (0, rows.table_width - tables.shape[-1]))
        self._buffers = replace(padding, block_tables=widest_tables)

    def fill(self, plan: StepPlan, shape: BatchShape) -> None:
        batch = self._rows.batch(plan.spans, shape, plan.snapshots)
        for name in _TENSORS:
            fresh = getattr(batch, name)
            if fresh is not None:
                front = tuple(slice(length) for length in fresh.shape)
                getattr(self._buffers, name)[front] = fresh

    def front(self, shape: BatchShape) -> Batch:
        """Views of the first tokens and spans."""
        buffers = self._buffers
        adapter_slots = None
        if shape.has_adapters:
            assert buffers.adapter_slots is not None
            adapter_slots = buffers.adapter_slots[: shape.tokens]
        shared_prefixes = None
        if shape.spans >= MIN_SPANS:
            assert buffers.shared_prefixes is not None
            shared_prefixes = buffers.shared_prefixes[..., : shape.spans + 1]
        return Batch(
            token_ids=buffers.token_ids[: shape.tokens],
            positions=buffers.positions[: shape.tokens],
            slots=buffers.slots[:, : shape.tokens],
            query_starts=buffers.query_starts[: shape.spans + 1],
            kv_lengths=buffers.kv_lengths[:, : shape.spans],
            block_tables=buffers.block_tables[:, : shape.spans],
            max_query_length=shape.max_query_length,
            adapter_slots=adapter_slots,
            shared_prefixes=shared_prefixes,
            state_sources=_first(buffers.state_sources, shape.spans),
            state_targets=_first(buffers.state_targets, shape.tokens),
            token_types=_first(buffers.token_types, shape.tokens),
        )


def _first(buffer: Tensor | None, count: int) -> Tensor | None:
    return None if buffer is None else buffer[:count]
