"""Each running sequence's tokens and blocks, and the batches that are cut from them."""

import numpy as np
import torch
from torch import Tensor

from octavo.engine.layers.batch import Batch
from octavo.engine.request import Request
from octavo.engine.runtime.transfer import upload, upload_indices
from octavo.engine.step import NO_ADAPTER, NULL_BLOCK, RowSetup, Span, Spans, StepPlan
from octavo.kernels.interface import PagedLayout


class Rows:
    """Tokens live on the device, so a step can use one that the host has not seen yet.

    There, the id of a virtual token is -1. Its embedding comes from the host with its span.
    """

    def __init__(
        self,
        count: int,
        max_length: int,
        block_size: int,
        vocab_size: int,
        has_encoder: bool,
        device: torch.device,
    ) -> None:
        self.count = count  # one more row follows, which stays empty and pads a batch
        self.max_length = max_length
        self.block_size = block_size
        self.has_encoder = has_encoder
        self._device = device
        self.token_ids = torch.zeros(count + 1, max_length + 1, dtype=torch.int32, device=device)
        self.table_width = -(-max_length // block_size)
        self._tables = np.full((count + 1, self.table_width), NULL_BLOCK, np.int32)
        self._encoder_tables = self._tables.copy()
        self._encoder_lengths = np.ones(count + 1, np.int32)
        self._vocab_size = vocab_size
        self._adapter_slots = np.full(count + 1, NO_ADAPTER, np.int32)
        self._with_tables: dict[int, Request] = {}  # by row

    def update(self, plan: StepPlan) -> None:
        for setup in plan.setups:
            token_ids = upload(self._real(np.array(setup.token_ids, np.int32)), self._device)
            self.token_ids[setup.row, : len(token_ids)] = token_ids
            self._tables[setup.row, : len(setup.blocks)] = setup.blocks
            self._encoder_tables[setup.row, : len(setup.encoder_blocks)] = setup.encoder_blocks
            self._encoder_lengths[setup.row] = len(setup.request.encoder_token_ids)
            self._adapter_slots[setup.row] = setup.adapter_slot
            self._with_tables.pop(setup.row, None)
            if setup.request.prompt_table is not None:
                self._with_tables[setup.row] = setup.request
        for row, index, block in plan.new_blocks:
            self._tables[row, index] = block
        if plan.new_tokens:
            rows, positions, token_ids = upload_indices(self._device, *np.array(plan.new_tokens).T)
            self.token_ids[rows, positions] = token_ids

    def have_virtual_tokens(self, spans: Spans) -> bool:
        return not self.has_encoder and bool(self._prompt_parts(spans))

    def padded(self, spans: Spans, size: int) -> Spans:
        """Add one-token spans that read the null block and write nothing."""
        padding = Spans.of([Span(self.count, 0, 1, write_from=1)] * (size - len(spans.rows)))
        return Spans(*np.concatenate([spans, padding], axis=1))

    def batch(self, spans: Spans) -> Batch:
        lengths = spans.ends - spans.starts
        rows, positions = expand(spans.rows, spans.starts, lengths)
        slots = self._slots(self._tables, rows, positions)
        slots[positions < np.repeat(spans.write_from, lengths)] = -1
        row_of, position_of, slot_of = upload_indices(self._device, rows, positions, slots)
        cross_layout = None
        if self.has_encoder:
            encoder_lengths = self._encoder_lengths[spans.rows]
            cross_layout = self._layout(self._encoder_tables, spans.rows, lengths, encoder_lengths)
        layout = self._layout(self._tables, spans.rows, lengths, spans.ends)
        return Batch(
            self.token_ids[row_of, position_of],
            position_of,
            slot_of,
            layout,
            cross_layout,
            self._adapters_of(rows),
            None if self.has_encoder else self._virtual(spans),
        )

    def encoder_batch(self, setups: list[RowSetup]) -> Batch:
        span_rows = np.array([setup.row for setup in setups])
        lengths = self._encoder_lengths[span_rows]
        rows, positions = expand(span_rows, np.zeros_like(lengths), lengths)
        token_ids, position_of, slots = upload_indices(
            self._device,
            self._real(np.concatenate([setup.request.encoder_token_ids for setup in setups])),
            positions,
            self._slots(self._encoder_tables, rows, positions),
        )
        layout = self._layout(self._encoder_tables, span_rows, lengths, lengths)
        spans = Spans.of(
            [Span(row, 0, length) for row, length in zip(span_rows, lengths, strict=True)]
        )
        return Batch(
            token_ids,
            position_of,
            slots,
            layout,
            None,
            self._adapters_of(rows),
            self._virtual(spans),
        )

    def _real(self, token_ids: np.ndarray) -> np.ndarray:
        return np.where(token_ids < self._vocab_size, token_ids, -1)

    def _adapters_of(self, rows: np.ndarray) -> Tensor | None:
        slots = self._adapter_slots[rows]
        return upload(slots, self._device) if (slots != NO_ADAPTER).any() else None

    def _prompt_parts(self, spans: Spans) -> list[tuple[int, Request]]:
        """The spans that run some of a prompt that has a table."""
        if not self._with_tables:
            return []
        requests = enumerate(map(self._with_tables.get, spans.rows.tolist()))
        return [(i, r) for i, r in requests if r and spans.starts[i] < len(r.input_token_ids)]

    def _virtual(self, spans: Spans) -> tuple[Tensor, Tensor] | None:
        places, embeddings = [], []
        for index, request in self._prompt_parts(spans):
            assert request.prompt_table is not None
            start, end = spans.starts[index], spans.ends[index]
            table_rows = np.array(request.input_token_ids[start:end]) - self._vocab_size
            virtual = np.flatnonzero(table_rows >= 0)
            places.append(spans.offsets[index] + start + virtual)
            embeddings.append(request.prompt_table[table_rows[virtual]])
        if not places:
            return None
        return upload(np.concatenate(places), self._device), upload(
            np.concatenate(embeddings), self._device
        )

    def _slots(self, tables: np.ndarray, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        indices, offsets = np.divmod(positions, self.block_size)
        return tables[rows, indices] * self.block_size + offsets

    def _layout(
        self, tables: np.ndarray, rows: np.ndarray, lengths: np.ndarray, kv_lengths: np.ndarray
    ) -> PagedLayout:
        width = -(-kv_lengths.max() // self.block_size)
        starts, kv, used = upload_indices(
            self._device, np.append(0, lengths.cumsum()), kv_lengths, tables[rows, :width]
        )
        return PagedLayout(starts, kv, used, int(lengths.max()))


def expand(
    labels: np.ndarray, starts: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Lay ranges end to end: for each of their elements, its range's label and its own value."""
    offsets = lengths.cumsum() - lengths
    values = np.arange(lengths.sum()) + np.repeat(starts - offsets, lengths)
    return np.repeat(labels, lengths), values
