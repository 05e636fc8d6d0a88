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
        ("processed", np.bool_),
        ("edited", np.bool_),
        ("candidates", np.int32),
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
        if edited := has_edits(setup):
            self._edits[setup.row] = RowEdits(setup)
        temperature = 0 if setup.num_candidates else params.temperature
        self._settings[setup.row] = (
            temperature and min(max(temperature, 1e-30), 1e30),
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
        changed = settings["edited"] | settings["processed"]
        reported = self._rows_of(logits, reporting, copy=bool(changed.any()))

        candidates = self._edit(logits, settings, rows, lengths, masks)
        peaks, token_ids = logits.max(dim=-1)  # a NaN counts as the maximum

        if (random := settings["temperature"] > 0).any():
            indices = self._upload(np.flatnonzero(random))
            # The peak goes first, so that no temperature can overflow.
            scores = self._rows_of(logits, random) - peaks[indices, None]
            token_ids[indices] = self._draw(
                scores, token_ids[indices], settings[random], lengths[random]
            )
            if settings["processed"].any():
                logits[indices] = scores

        if not reporting.any():
            return Sampled(token_ids, peaks.isfinite(), None, candidates)
        if (processed := settings["processed"][reporting]).any():
            reported = self._rows_of(logits, reporting).where(
                self._upload(processed)[:, None], reported
            )
        chosen, top_k = self._rows_of(token_ids, reporting), int(settings["logprobs"].max())
        scored = score_tokens(self._kernels, reported, chosen, top_k)
        return Sampled(token_ids, peaks.isfinite(), scored, candidates)

    def _edit(
        self,
        logits: Tensor,
        settings: np.ndarray,
        rows: np.ndarray,
        lengths: np.ndarray,
        masks: list[np.ndarray],
    ) -> list[Tensor]:
        """Returns the beams' candidates. As in transformers, their edits follow the softmax."""
        searching, count = settings["candidates"] > 0, int(settings["candidates"].max())
        edits_beams = bool(settings["edited"][searching].any())
        raw = self._rows_of(logits, searching, copy=edits_beams)
        if edits_beams:
            logits[self._upload(np.flatnonzero(searching))] = all_logprobs(self._kernels, raw)
        if edited := np.flatnonzero(settings["edited"]).tolist():
            targets = [Target(i, self._edits[rows[i]], int(lengths[i])) for i in edited]
            edit_logits(logits, targets, self._history, masks)
        if edits_beams:
            return best_edited_candidates(
                self._kernels, self._rows_of(logits, searching), raw, count
            )
        return best_candidates(self._kernels, raw, count) if count else []

    def _draw(
        self, scores: Tensor, best: Tensor, settings: np.ndarray, positions: np.ndarray
    ) -> Tensor:
        """Leaves `scores` as processed logprobs need them. Ties with the last token kept stay."""
        if (settings["temperature"] != 1).any():
            scores /= self._upload(settings["temperature"])[:, None]
        top_k, top_p = settings["top_k"], settings["top_p"]
        truncated = (top_k < self._vocab_size) | (top_p < 1)
        floors = self._upload(settings["log_min_p"])
        if truncated.any():
            indices = self._upload(np.flatnonzero(truncated))
            limits = self._upload(top_k[truncated]), self._upload(top_p[truncated])
            cutoffs = self._kernels.cutoffs(self._rows_of(scores, truncated), *limits)
            floors[indices] = torch.maximum(floors[indices], cutoffs)
        if settings["processed"].any():
            scores.masked_fill_(scores < floors[:, None], -torch.inf)
        seeds = self._upload(settings["seed"].astype(np.int64))
        drawn = self._kernels.gumbel_argmax(scores, floors, seeds, self._upload(positions))
        # top_k=1 is a common way to ask for greedy, so it must break ties as greedy does.
        return torch.where(self._upload(top_k == 1), best, drawn) if (top_k == 1).any() else drawn

    def _rows_of(self, tensor: Tensor, wanted: np.ndarray, copy: bool = False) -> Tensor:
        """Logits are large, so all or none of them are a view unless `copy` is set."""
        if not wanted.any():
            return tensor[:0]
        return tensor if wanted.all() and not copy else tensor[self._upload(np.flatnonzero(wanted))]

    def _upload(self, array: np.ndarray) -> Tensor:
        return upload(array, self._history.device)
