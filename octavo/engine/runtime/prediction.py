"""Runs a checkpoint's MTP layer: after every step to fill its KV, and before one to guess tokens.

Its position p takes the model's hidden state at p and token p + 1, and guesses token p + 2. So the
last key of a cached prefix was made with another request's token, which can only worsen a guess.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from octavo.engine.layers.batch import Batch, LayerCache
from octavo.engine.layers.embedding import Layer
from octavo.engine.layers.predictor import Predictor
from octavo.engine.runtime.rows import Rows, expand
from octavo.engine.runtime.transfer import upload, upload_indices
from octavo.engine.step import Span, Spans

Choose = Callable[[Tensor, np.ndarray, np.ndarray], object]  # hidden states, rows and positions


class Prediction:
    def __init__(
        self, predictor: Predictor, most_guesses: int, num_rows: int, like: Tensor
    ) -> None:
        """`like` is an empty [hidden] of the model's type and device."""
        self.predictor = predictor
        self.caches: list[LayerCache] = []
        # The host finds out later which of a step's samples were kept, so each leaves its result.
        self._results = like.new_zeros((num_rows, most_guesses + 1, len(like)))  # rings by position

    def follow(self, embed: Layer, rows: Rows, spans: Spans, batch: Batch, hidden: Tensor) -> None:
        """Once the step's samples are among the rows' tokens."""
        results = self._run(embed, rows, spans, batch, hidden[: len(batch.positions)])
        if spans.samples.any():
            own_rows, positions = expand(spans.rows, spans.ends - spans.samples, spans.samples)
            tokens = np.repeat(spans.offsets, spans.samples) + positions
            places = positions % self._results.shape[1]
            row_of, place_of, token_of = upload_indices(hidden.device, own_rows, places, tokens)
            self._results[row_of, place_of] = results[token_of]

    def guess(self, embed: Layer, rows: Rows, spans: Spans, choose: Choose) -> Tensor:
        """`choose` puts each guess among the rows' tokens. Returns them in the order of spans."""
        device = self._results.device
        guessing = spans.guesses > 0
        own_rows = spans.rows[guessing]
        ends = spans.ends[guessing]
        positions = ends - spans.guesses[guessing]
        guessed = upload_indices(device, *expand(own_rows, positions, ends - positions))

        places = (positions - 2) % self._results.shape[1]
        hidden = self._results[tuple(upload_indices(device, own_rows, places))]
        choose(hidden, own_rows, positions)
        while (going_on := np.flatnonzero(positions + 1 < ends)).size:
            own_rows, ends, positions = own_rows[going_on], ends[going_on], positions[going_on] + 1
            pairs = zip(own_rows.tolist(), positions.tolist(), strict=True)
            step = Spans.of([Span(row, position - 2, position - 1) for row, position in pairs])
            hidden = hidden[upload(going_on, device)]
            hidden = self._run(embed, rows, step, rows.batch(step), hidden)
            choose(hidden, own_rows, positions)
        return rows.token_ids[tuple(guessed)]

    def _run(self, embed: Layer, rows: Rows, spans: Spans, batch: Batch, hidden: Tensor) -> Tensor:
        following = upload_indices(
            hidden.device, *expand(spans.rows, spans.starts + 1, spans.lengths)
        )
        token_ids = torch.clamp(rows.token_ids[tuple(following)], min=0)  # a virtual one's is -1
        plain = replace(batch, adapter_slots=None)
        return self.predictor(hidden, embed(token_ids), plain, self.caches)
