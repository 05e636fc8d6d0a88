"""Each running sequence's tokens and block tables, and the batches that are cut from them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.engine.cache_groups import CacheGroup
from octavo.engine.layers.batch import Batch
from octavo.engine.request import Request
from octavo.engine.runtime.shared_prefixes import MIN_SPANS, find_shared_prefixes
from octavo.engine.runtime.transfer import upload, upload_indices
from octavo.engine.step import (
    NO_ADAPTER,
    NULL_BLOCK,
    NULL_STATE,
    RowSetup,
    SlotCopy,
    Snapshot,
    Span,
    Spans,
    StepPlan,
)

_NO_SLOT = -1


class BatchShape(NamedTuple):
    """What a batch is padded to, with empty spans and with tokens that belong to none."""

    tokens: int
    spans: int
    max_query_length: int
    has_adapters: bool


class Rows:
    """Tokens live on the device, so a step can use one that the host has not seen yet.

    There, the id of a virtual token is -1. Its embedding comes from the host with its span.
    """

    def __init__(
        self, count: int, max_length: int, block_size: int, vocab_size: int, device: torch.device
    ) -> None:
        self.count = count  # one more row follows, which stays empty and pads a batch
        self.max_length = max_length
        self.block_size = block_size
        self.table_width = math.ceil(max_length / block_size)
        self.token_ids = torch.zeros(count + 1, max_length + 1, dtype=torch.int32, device=device)
        self._device = device
        self._vocab_size = vocab_size
        self.has_token_types = False
        self._second_segments = np.zeros(count + 1, np.int32)
        self._encoder_lengths = np.ones(count + 1, np.int32)
        self._adapter_slots = np.full(count + 1, NO_ADAPTER, np.int32)
        self._with_prompt_table: dict[int, Request] = {}  # by row
        self.make_tables([])

    def make_tables(self, groups: list[CacheGroup], has_states: bool = False) -> None:
        """An empty block table for each row in each cache group."""
        size = (len(groups), self.count + 1, self.table_width)
        self._tables = np.full(size, NULL_BLOCK, np.int32)
        self._has_states = has_states
        self._encoder_groups = [i for i, group in enumerate(groups) if group.kind == "encoder"]
        self._window_groups = [i for i, group in enumerate(groups) if group.kind == "window"]

    @property
    def has_encoder(self) -> bool:
        return bool(self._encoder_groups)

    def update(self, plan: StepPlan) -> None:
        for setup in plan.setups:
            self._set_up(setup)
        for group, row, index, block in plan.table_updates:
            self._tables[group, row, index] = block
        if plan.new_tokens:
            rows, positions, token_ids = upload_indices(self._device, *np.array(plan.new_tokens).T)
            self.token_ids[rows, positions] = token_ids

    def have_virtual_tokens(self, spans: Spans) -> bool:
        return not self.has_encoder and bool(self._spans_with_prompt_table(spans))

    def have_adapters(self, spans: Spans) -> bool:
        return bool((self._adapter_slots[spans.rows] != NO_ADAPTER).any())

    def batch(
        self, spans: Spans, shape: BatchShape | None = None, snapshots: Sequence[Snapshot] = ()
    ) -> Batch:
        is_padded = shape is not None
        shape = shape or self._unpadded_shape(spans)
        lengths = spans.lengths
        rows, positions = expand(spans.rows, spans.starts, lengths)
        writes = positions >= np.repeat(spans.write_from, lengths)
        rows = _pad(rows, shape.tokens, self.count)
        positions = _pad(positions, shape.tokens, 0)
        writes = _pad(writes, shape.tokens, False)
        span_rows = _pad(spans.rows, shape.spans, self.count)
        lengths = _pad(lengths, shape.spans, 0)
        ends = _pad(spans.ends, shape.spans, 1)

        slots = np.where(writes, self._slots(rows, positions), _NO_SLOT)
        kv_lengths = ends[None].repeat(len(slots), axis=0)
        for group in self._encoder_groups:
            slots[group] = _NO_SLOT
            kv_lengths[group] = self._encoder_lengths[span_rows]
        tables = self._used_tables(span_rows, kv_lengths)
        shared = self._shared_prefixes(tables, kv_lengths, lengths)
        arrays = (rows, positions, slots, _starts(lengths), kv_lengths, tables, shared)
        uploaded = upload_indices(self._device, *arrays)
        row_of, position_of, slot_of, query_starts, kv_length_of, table_of, shared_of = uploaded
        may_share = shape.spans >= MIN_SPANS if is_padded else shared.any()  # a graph serves both
        state_sources, state_targets = self._states(spans, shape, snapshots)
        return Batch(
            token_ids=self.token_ids[row_of, position_of],
            positions=position_of,
            slots=slot_of,
            query_starts=query_starts,
            kv_lengths=kv_length_of,
            block_tables=table_of,
            max_query_length=shape.max_query_length,
            adapter_slots=self._adapters_of(rows) if shape.has_adapters else None,
            virtual=None if self.has_encoder else self._virtual(spans),
            shared_prefixes=shared_of if may_share else None,
            state_sources=state_sources,
            state_targets=state_targets,
            token_types=self._token_types(rows, positions) if self.has_token_types else None,
        )

    def copies(self, spans: Spans, slot_copies: list[SlotCopy]) -> tuple[Tensor, Tensor]:
        """As `Batch` has them."""
        groups, rows, positions, blocks = np.array(slot_copies).T
        slots = np.full((len(self._tables), len(rows)), _NO_SLOT)
        slots[groups, np.arange(len(rows))] = blocks * self.block_size + positions % self.block_size
        tokens = self._token_indices(spans, rows, positions)
        token_of, slot_of = upload_indices(self._device, tokens, slots)
        return token_of, slot_of

    def encoder_batch(self, setups: list[RowSetup]) -> Batch:
        """The encoder's own attention borrows the blocks that it is about to fill.

        So here the decoder's groups show the table of an encoder group, and not their own.
        """
        groups = np.full(len(self._tables), self._encoder_groups[0])
        groups[self._encoder_groups] = self._encoder_groups
        inputs = [setup.request.encoder_token_ids for setup in setups]
        spans = Spans.of([Span(s.row, 0, len(s.request.encoder_token_ids)) for s in setups])
        lengths = spans.lengths
        rows, positions = expand(spans.rows, spans.starts, lengths)
        token_ids = self._hide_virtual(np.concatenate(inputs))
        slots = self._slots(rows, positions)[groups]
        kv_lengths = lengths[None].repeat(len(groups), axis=0)
        tables = self._used_tables(spans.rows, kv_lengths)[groups]
        token_id_of, position_of, slot_of, query_starts, kv_length_of, table_of = upload_indices(
            self._device, token_ids, positions, slots, _starts(lengths), kv_lengths, tables
        )
        return Batch(
            token_ids=token_id_of,
            positions=position_of,
            slots=slot_of,
            query_starts=query_starts,
            kv_lengths=kv_length_of,
            block_tables=table_of,
            max_query_length=int(lengths.max()),
            adapter_slots=self._adapters_of(rows) if self.have_adapters(spans) else None,
            virtual=self._virtual(spans),
        )

    def _set_up(self, setup: RowSetup) -> None:
        row = setup.row
        token_ids = self._hide_virtual(np.array(setup.token_ids, np.int32))
        self.token_ids[row, : len(token_ids)] = upload(token_ids, self._device)
        for group, blocks in enumerate(setup.block_tables):
            self._tables[group, row, : len(blocks)] = blocks
        self._encoder_lengths[row] = len(setup.request.encoder_token_ids)
        self._adapter_slots[row] = setup.adapter_slot
        readout = setup.request.readout
        self._second_segments[row] = 0 if readout is None else readout.second_segment
        self._with_prompt_table.pop(row, None)
        if setup.request.prompt_table is not None:
            self._with_prompt_table[row] = setup.request

    def _slots(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """[groups, tokens]"""
        indices, offsets = np.divmod(positions, self.block_size)
        return self._tables[:, rows, indices] * self.block_size + offsets

    def _used_tables(self, rows: np.ndarray, kv_lengths: np.ndarray) -> np.ndarray:
        """[groups, spans, blocks], no wider than the longest span needs."""
        width = math.ceil(kv_lengths.max() / self.block_size)
        return self._tables[:, rows, :width]

    def _shared_prefixes(
        self, tables: np.ndarray, kv_lengths: np.ndarray, lengths: np.ndarray
    ) -> np.ndarray:
        """[groups, 3, spans + 1]. A window moves on, so its spans share nothing for long."""
        shared = np.zeros((len(tables), 3, len(lengths) + 1), np.int32)
        is_decoding = lengths == 1
        if is_decoding.sum() >= MIN_SPANS:
            for group in set(range(len(tables))).difference(self._window_groups):
                shared[group] = find_shared_prefixes(
                    tables[group], kv_lengths[group], is_decoding, self.block_size
                )
        return shared

    def _states(
        self, spans: Spans, shape: BatchShape, snapshots: Sequence[Snapshot]
    ) -> Sequence[Tensor | None]:
        """The sources and targets of a `ScanLayout`."""
        if not self._has_states:
            return None, None
        targets = np.full(shape.tokens, NULL_STATE, np.int32)
        targets[spans.offsets + spans.ends - np.maximum(spans.samples, 1)] = spans.state_to
        if snapshots:
            rows, positions, slots = np.array(snapshots).T
            targets[self._token_indices(spans, rows, positions - 1)] = slots
        return upload_indices(
            self._device, _pad(spans.state_from, shape.spans, NULL_STATE), targets
        )

    def _token_types(self, rows: np.ndarray, positions: np.ndarray) -> Tensor:
        starts = self._second_segments[rows]
        return upload(((starts > 0) & (positions >= starts)).astype(np.int32), self._device)

    def _token_indices(self, spans: Spans, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Among the step's tokens."""
        offsets = np.zeros(self.count, np.int32)
        offsets[spans.rows] = spans.offsets
        indices: np.ndarray = offsets[rows] + positions
        return indices

    def _hide_virtual(self, token_ids: np.ndarray) -> np.ndarray:
        return np.where(token_ids < self._vocab_size, token_ids, -1)

    def _adapters_of(self, rows: np.ndarray) -> Tensor:
        return upload(self._adapter_slots[rows], self._device)

    def _unpadded_shape(self, spans: Spans) -> BatchShape:
        lengths = spans.lengths
        longest = int(lengths.max())
        return BatchShape(int(lengths.sum()), len(lengths), longest, self.have_adapters(spans))

    def _spans_with_prompt_table(self, spans: Spans) -> list[tuple[int, Request]]:
        """By index, the spans that run some of a prompt that has a table."""
        if not self._with_prompt_table:
            return []
        found = []
        for index, row in enumerate(spans.rows.tolist()):
            request = self._with_prompt_table.get(row)
            if request is not None and spans.starts[index] < len(request.input_token_ids):
                found.append((index, request))
        return found

    def _virtual(self, spans: Spans) -> tuple[Tensor, Tensor] | None:
        places = []
        embeddings = []
        for index, request in self._spans_with_prompt_table(spans):
            assert request.prompt_table is not None
            start = spans.starts[index]
            end = spans.ends[index]
            table_rows = np.array(request.input_token_ids[start:end]) - self._vocab_size
            virtual = np.flatnonzero(table_rows >= 0)
            places.append(spans.offsets[index] + start + virtual)
            embeddings.append(request.prompt_table[table_rows[virtual]])
        if not places:
            return None
        return (
            upload(np.concatenate(places), self._device),
            upload(np.concatenate(embeddings), self._device),
        )


def expand(
    labels: np.ndarray, starts: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Lay ranges end to end: for each of their elements, its range's label and its own value."""
    offsets = lengths.cumsum() - lengths
    values = np.arange(lengths.sum()) + np.repeat(starts - offsets, lengths)
    return np.repeat(labels, lengths), values


def _pad(values: np.ndarray, length: int, padding: int) -> np.ndarray:
    if len(values) == length:
        return values
    padded = np.full(length, padding, values.dtype)
    padded[: len(values)] = values
    return padded


def _starts(lengths: np.ndarray) -> np.ndarray:
    """Of ranges laid end to end, followed by the end of the last."""
    return np.append(0, lengths.cumsum())
