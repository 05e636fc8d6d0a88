"""Chooses the next token of every sequence in a step at once, without reading the device."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.engine.runtime.logit_edits import RowEdits, Target, edit_logits, has_edits
from octavo.engine.runtime.scoring import DeviceScores, best_candidates, score_tokens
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

    def sample(self, logits: Tensor, rows: np.ndarray, lengths: np.ndarray) -> Sampled:
        """Consumes [spans, vocab] float32 logits. `lengths` are the new tokens' positions."""
        settings = self._settings[rows]
        reporting = settings["logprobs"] != _NO_LOGPROBS
        reporters = self._upload(np.flatnonzero(reporting)) if reporting.any() else None
        reported = None if reporters is None else logits[reporters]  # a copy, so it stays raw

        candidates = self._edit(logits, settings, rows, lengths)
        peaks, token_ids = logits.max(dim=-1)  # a NaN counts as the maximum

        if (random := np.flatnonzero(settings["temperature"])).size:
            indices = self._upload(random)
            # The peak goes first, so that no temperature can overflow.
            scores = logits[indices].sub_(peaks[indices, None])
            token_ids[indices] = self._draw(
                scores, token_ids[indices], settings[random], lengths[random]
            )
            if settings["processed"].any():
                logits[indices] = scores

        if reporters is None or reported is None:
            return Sampled(token_ids, peaks.isfinite(), None, candidates)
        if (processed := settings["processed"][reporting]).any():
            reported = torch.where(self._upload(processed)[:, None], logits[reporters], reported)
        top_k = int(settings["logprobs"].max())
        return Sampled(
            token_ids, peaks.isfinite(), score_tokens(reported, token_ids[reporters], top_k), candidates
        )

    def _edit(
        self, logits: Tensor, settings: np.ndarray, rows: np.ndarray, lengths: np.ndarray
    ) -> list[Tensor]:
        """Returns the beams' candidates. As in transformers, their edits follow the softmax."""
        if (searching := np.flatnonzero(settings["candidates"])).size:
            beams = self._upload(searching)
            logits[beams] = logprobs = logits[beams].log_softmax(dim=-1)
        if edited := np.flatnonzero(settings["edited"]).tolist():
            targets = [Target(i, self._edits[rows[i]], int(lengths[i])) for i in edited]
            edit_logits(logits, targets, self._history)
        if not searching.size:
            return []
        differ = bool(settings["edited"][searching].any())
        scores = logits[beams] if differ else logprobs
        return best_candidates(scores, logprobs, int(settings["candidates"].max()), differ)

    def _draw(
        self, scores: Tensor, best: Tensor, settings: np.ndarray, positions: np.ndarray
    ) -> Tensor:
        """Leaves `scores` tempered and truncated. Tokens tied with the last one kept stay too."""
        scores /= self._upload(settings["temperature"])[:, None]
        top_k, top_p = settings["top_k"], settings["top_p"]
        truncated = np.flatnonzero((top_k < self._vocab_size) | (top_p < 1))
        if truncated.size or np.isfinite(settings["log_min_p"]).any():
            floors = self._upload(settings["log_min_p"])
            if truncated.size:
                indices = self._upload(truncated)
                cutoffs = self._kernels.cutoffs(
                    scores[indices], self._upload(top_k[truncated]), self._upload(top_p[truncated])
                )
                floors[indices] = torch.maximum(floors[indices], cutoffs)
            scores.masked_fill_(scores < floors[:, None], -torch.inf)
        seeds = self._upload(settings["seed"].astype(np.int64))
        drawn = self._kernels.gumbel_argmax(scores, seeds, self._upload(positions))
        # top_k=1 is a common way to ask for greedy, so it must break ties as greedy does.
        return torch.where(self._upload(top_k == 1), best, drawn) if (top_k == 1).any() else drawn

    def _upload(self, array: np.ndarray) -> Tensor:
        return upload(array, self._history.device)
