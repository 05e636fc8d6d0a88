"""Chooses the next token of every sequence in a step at once, without reading the device."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.engine.runtime.logit_edits import RowEdits, Target, edit_logits, has_edits
from octavo.engine.runtime.scoring import (
    DeviceScores,
    all_logprobs,
    best_candidates,
    best_edited_candidates,
    score_tokens,
)
from octavo.engine.runtime.transfer import upload
from octavo.engine.step import RowSetup
from octavo.kernels.interface import Kernels

_NO_LOGPROBS = -1
_SETTINGS = np.dtype(
    [
        ("temperature", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("log_min_p", np.float32),
        ("seed", np.uint64),
        ("logprobs", np.int32),
        ("processed", np.bool_),  # it reports the logprobs that it sampled from
        ("edited", np.bool_),  # it has a bias, ban or penalty
        ("candidates", np.int32),  # for a beam, the best tokens to report
    ]
)


class Sampled(NamedTuple):
    token_ids: Tensor  # [spans] int64, always in the vocabulary
    finite: Tensor  # [spans] bool; where not, the token means nothing
    scores: DeviceScores | None  # for the spans that want logprobs
    candidates: list[Tensor]  # for the spans of beams


class Sampler:
    def __init__(self, kernels: Kernels, num_rows: int, vocab_size: int, history: Tensor) -> None:
        self._kernels = kernels
        self._vocab_size = vocab_size
        self._history = history
        self._settings = np.zeros(num_rows, _SETTINGS)
        self._edits: dict[int, RowEdits] = {}

    def set_row(self, setup: RowSetup) -> None:
        params = setup.request.params
        edited = has_edits(setup)
        if edited:
            self._edits[setup.row] = RowEdits(setup)
        temperature = 0.0
        if params.temperature and not setup.num_candidates:
            temperature = min(max(params.temperature, 1e-30), 1e30)  # within float32's range
        self._settings[setup.row] = (
            temperature,
            min(params.top_k, self._vocab_size) if params.top_k > 0 else self._vocab_size,
            params.top_p,
            math.log(params.min_p) if params.min_p else -math.inf,
            setup.seed % 2**64,
            _NO_LOGPROBS if params.logprobs is None else params.logprobs,
            params.logprobs_mode == "processed_logprobs",
            edited,
            setup.num_candidates,
        )

    def sample(
        self, logits: Tensor, rows: np.ndarray, lengths: np.ndarray, masks: list[np.ndarray]
    ) -> Sampled:
        """Consumes [spans, vocab] float32 logits. `lengths` are the new tokens' positions."""
        settings = self._settings[rows]
        reporting = settings["logprobs"] != _NO_LOGPROBS
        overwritten = settings["edited"] | settings["processed"]
        reported = self._rows_of(logits, reporting, copy=bool(overwritten.any()))

        candidates = self._edit(logits, settings, rows, lengths, masks)
        peaks, token_ids = self._kernels.best_tokens(logits)

        random = settings["temperature"] > 0
        if random.any():
            indices = self._indices_of(random)
            # Subtract the peak before dividing, so that no temperature can overflow.
            scores = self._rows_of(logits, random) - peaks[indices, None]
            best = token_ids[indices]
            token_ids[indices] = self._draw(scores, best, settings[random], lengths[random])
            if settings["processed"].any():
                logits[indices] = scores

        if not reporting.any():
            return Sampled(token_ids, peaks.isfinite(), None, candidates)
        processed = settings["processed"][reporting]
        if processed.any():
            wants_processed = self._upload(processed)[:, None]
            reported = torch.where(wants_processed, self._rows_of(logits, reporting), reported)
        chosen = self._rows_of(token_ids, reporting)
        num_alternatives = int(settings["logprobs"].max())
        scored = score_tokens(self._kernels, reported, chosen, num_alternatives)
        return Sampled(token_ids, peaks.isfinite(), scored, candidates)

    def _edit(
        self,
        logits: Tensor,
        settings: np.ndarray,
        rows: np.ndarray,
        lengths: np.ndarray,
        masks: list[np.ndarray],
    ) -> list[Tensor]:
        """Edits `logits` in place, and returns the beams' candidates.

        As in transformers, a beam's edits come after the softmax.
        """
        beams = settings["candidates"] > 0
        num_candidates = int(settings["candidates"].max())
        # The others are ranked by their logits even now, or a neighbour could reorder a near tie.
        edited_beams = beams & settings["edited"]
        edits_beams = bool(edited_beams.any())
        raw = self._rows_of(logits, beams, copy=edits_beams)
        if edits_beams:
            own = self._rows_of(raw, edited_beams[beams])
            logits[self._indices_of(edited_beams)] = all_logprobs(self._kernels, own)
        edited = np.flatnonzero(settings["edited"]).tolist()
        if edited:
            targets = [Target(i, self._edits[rows[i]], int(lengths[i])) for i in edited]
            edit_logits(logits, targets, self._history, masks)
        if not num_candidates:
            return []
        if edits_beams:
            scores = self._rows_of(logits, beams)
            is_edited = self._upload(edited_beams[beams])
            return best_edited_candidates(self._kernels, scores, raw, is_edited, num_candidates)
        return best_candidates(self._kernels, raw, num_candidates)

    def _draw(
        self, scores: Tensor, best: Tensor, settings: np.ndarray, positions: np.ndarray
    ) -> Tensor:
        """Samples from [spans, vocab] `scores`, and leaves them as processed logprobs need them."""
        if (settings["temperature"] != 1).any():
            scores /= self._upload(settings["temperature"])[:, None]
        floors = self._floors(scores, settings)
        if settings["processed"].any():
            scores.masked_fill_(scores < floors[:, None], -torch.inf)
        seeds = self._upload(settings["seed"].astype(np.int64))
        position_of = self._upload(positions.astype(np.int64))  # another type would compile again
        drawn = self._kernels.gumbel_argmax(scores, floors, seeds, position_of)
        # top_k=1 is a common way to ask for greedy, so it must break ties as greedy does.
        greedy = settings["top_k"] == 1
        if greedy.any():
            return torch.where(self._upload(greedy), best, drawn)
        return drawn

    def _floors(self, scores: Tensor, settings: np.ndarray) -> Tensor:
        """[spans]: the lowest score that top-k, top-p and min-p keep. Ties with it are kept too."""
        floors = self._upload(settings["log_min_p"])
        truncated = (settings["top_k"] < self._vocab_size) | (settings["top_p"] < 1)
        if truncated.any():
            indices = self._indices_of(truncated)
            top_k = self._upload(settings["top_k"][truncated])
            top_p = self._upload(settings["top_p"][truncated])
            cutoffs = self._kernels.cutoffs(self._rows_of(scores, truncated), top_k, top_p)
            floors[indices] = torch.maximum(floors[indices], cutoffs)
        return floors

    def _rows_of(self, tensor: Tensor, wanted: np.ndarray, copy: bool = False) -> Tensor:
        """Logits are large, so when every row is wanted they are copied only if `copy` is set."""
        if not wanted.any():
            return tensor[:0]
        if wanted.all() and not copy:
            return tensor
        return tensor[self._indices_of(wanted)]

    def _indices_of(self, mask: np.ndarray) -> Tensor:
        return self._upload(np.flatnonzero(mask))

    def _upload(self, array: np.ndarray) -> Tensor:
        return upload(array, self._history.device)
