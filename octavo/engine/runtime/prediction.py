"""Runs a checkpoint's MTP layer: after every step to fill its KV, and before one to draft tokens.

Its position p takes the model's hidden state at p and token p + 1, and predicts token p + 2. So the
last key of a cached prefix was made with another request's token, which can only worsen a draft.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from octavo.engine.layers.batch import Batch, LayerCache
from octavo.engine.layers.predictor import Predictor
from octavo.engine.models.interface import Model, Predicting
from octavo.engine.runtime.rows import Rows, expand
from octavo.engine.runtime.sampler import Sampler
from octavo.engine.runtime.transfer import upload, upload_indices
from octavo.engine.speculative_config import MOST_SPECULATIVE_TOKENS
from octavo.engine.step import Span, Spans
from octavo.kernels.collectives import Group


class Prediction:
    """It is handed the model each time, since sleep replaces that."""

    def __init__(
        self, predictor: Predictor, rows: Rows, sampler: Sampler, group: Group, dtype: torch.dtype
    ) -> None:
        self.caches: list[LayerCache] = []
        self._predictor = predictor
        self._rows = rows
        self._sampler = sampler
        self._group = group
        self._device = rows.token_ids.device
        # Only the host finds out which of a step's samples are kept, so each leaves its result.
        size = (rows.count, MOST_SPECULATIVE_TOKENS + 1, len(predictor.hidden_norm.weight))
        self._results = torch.zeros(size, dtype=dtype, device=self._device)  # rings, by position

    def follow(self, model: Model, spans: Spans, batch: Batch, hidden: Tensor) -> None:
        """Once the step's samples are among the rows' tokens."""
        results = self._run(model, spans, batch, hidden[: len(batch.positions)])
        if spans.samples.any():
            rows, positions = expand(spans.rows, spans.ends - spans.samples, spans.samples)
            tokens = upload(np.repeat(spans.offsets, spans.samples) + positions, self._device)
            self._results[self._places(rows, positions)] = results[tokens]

    def propose(self, model: Model, spans: Spans) -> Tensor:
        """Puts the drafts among the rows' tokens, and returns them in the order of the spans."""
        has_draft = spans.num_to_draft > 0
        rows = spans.rows[has_draft]
        ends = spans.ends[has_draft]
        positions = ends - spans.num_to_draft[has_draft]
        draft_cells = self._cells(*expand(rows, positions, ends - positions))

        hidden = self._results[self._places(rows, positions - 2)]
        self._choose(model, hidden, rows, positions)
        while (positions + 1 < ends).any():
            unfinished = np.flatnonzero(positions + 1 < ends)
            rows = rows[unfinished]
            ends = ends[unfinished]
            positions = positions[unfinished] + 1
            pairs = zip(rows.tolist(), positions.tolist(), strict=True)
            step = Spans.of([Span(row, position - 2, position - 1) for row, position in pairs])
            hidden = hidden[upload(unfinished, self._device)]
            hidden = self._run(model, step, self._rows.batch(step), hidden)
            self._choose(model, hidden, rows, positions)
        return self._rows.token_ids[draft_cells]

    def _run(self, model: Model, spans: Spans, batch: Batch, hidden: Tensor) -> Tensor:
        assert isinstance(model, Predicting)
        following = self._cells(*expand(spans.rows, spans.starts + 1, spans.lengths))
        token_ids = self._rows.token_ids[following].clamp(min=0)  # a virtual one's is -1
        plain = replace(batch, adapter_slots=None)
        return self._predictor(hidden, model.embed.rows(token_ids), plain, self.caches)

    def _choose(
        self, model: Model, hidden: Tensor, rows: np.ndarray, positions: np.ndarray
    ) -> None:
        """With the noise that the model will get there, so that the two often agree."""
        token_ids = self._sampler.sample(model.head(hidden), rows, positions, []).token_ids
        self._group.broadcast(token_ids)
        self._rows.token_ids[self._cells(rows, positions)] = token_ids.int()

    def _places(self, rows: np.ndarray, positions: np.ndarray) -> tuple[Tensor, ...]:
        return self._cells(rows, positions % self._results.shape[1])

    def _cells(self, rows: np.ndarray, columns: np.ndarray) -> tuple[Tensor, ...]:
        return tuple(upload_indices(self._device, rows, columns))
