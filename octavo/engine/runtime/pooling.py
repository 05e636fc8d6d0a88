"""Reads a step's final hidden states for the requests that pool, without reading the device."""

import numpy as np
import torch
from torch import Tensor

from octavo.engine.models.interface import Model
from octavo.engine.models.pooled import PooledModel
from octavo.engine.pooling import Readout
from octavo.engine.runtime.rows import expand
from octavo.engine.runtime.transfer import upload, upload_indices
from octavo.engine.step import RowSetup, Spans

_READOUT = np.dtype([("start", np.int32), ("end", np.int32), ("per_token", np.bool_)])


class Pooler:
    """`cls` and `last` are means over one position. It keeps no model, since sleep replaces it."""

    def __init__(self, num_rows: int, device: torch.device) -> None:
        self._device = device
        self._readouts = np.zeros(num_rows, _READOUT)
        self._totals: Tensor | None = None  # [rows, hidden], of a prompt's chunks so far

    def set_row(self, setup: RowSetup) -> None:
        readout = setup.request.readout or Readout(0, 0)
        self._readouts[setup.row] = (readout.start, readout.end, readout.per_token)

    def read(self, model: Model, hidden: Tensor, spans: Spans) -> list[list[Tensor]]:
        """`pooled` and `per_token` of a `StepResult`. What nobody wants is empty."""
        if not isinstance(model, PooledModel):
            return [[], []]
        return [self._pooled(model, hidden, spans), self._per_token(model, hidden, spans)]

    def _pooled(self, model: PooledModel, hidden: Tensor, spans: Spans) -> list[Tensor]:
        """[spans, width], for each span that reaches the last position of its readout."""
        chosen, starts, ends = self._overlaps(spans, per_token=False)
        if not chosen.size:
            return []
        rows = spans.rows[chosen]
        readouts = self._readouts[rows]
        _, tokens = expand(rows, starts + spans.offsets[chosen], ends - starts)
        finished = np.flatnonzero(ends == readouts["end"])
        token_of, lengths, row_of, finished_of = upload_indices(
            self._device, tokens, ends - starts, rows, finished
        )

        # In float64, so that the result does not depend on where a prompt was chunked.
        takes_max = model.spec.pooling_type == "max"
        totals = torch.segment_reduce(
            hidden.index_select(0, token_of).double(),
            "max" if takes_max else "sum",
            lengths=lengths,
            unsafe=True,
        )
        if self._totals is None:
            self._totals = totals.new_zeros(len(self._readouts), totals.shape[1])
        combine = torch.maximum if takes_max else torch.add
        has_earlier_chunk = upload(starts > readouts["start"], self._device)[:, None]
        totals = torch.where(has_earlier_chunk, combine(totals, self._totals[row_of]), totals)
        self._totals[row_of] = totals

        if not finished.size:
            return []
        if not takes_max:
            totals /= upload(readouts["end"] - readouts["start"], self._device)[:, None]
        return [model.of_pooled(totals[finished_of].float())]

    def _per_token(self, model: PooledModel, hidden: Tensor, spans: Spans) -> list[Tensor]:
        """[tokens, width]"""
        chosen, starts, ends = self._overlaps(spans, per_token=True)
        if not chosen.size:
            return []
        _, tokens = expand(chosen, starts + spans.offsets[chosen], ends - starts)
        return [model.of_token(hidden[upload(tokens, self._device)].float())]

    def _overlaps(self, spans: Spans, per_token: bool) -> tuple[np.ndarray, ...]:
        """The spans that run some of such a readout, and where that starts and ends."""
        readouts = self._readouts[spans.rows]
        starts = np.maximum(spans.starts, readouts["start"])
        ends = np.minimum(spans.ends, readouts["end"])
        chosen = np.flatnonzero((starts < ends) & (readouts["per_token"] == per_token))
        return chosen, starts[chosen], ends[chosen]
