"""Bias, bans and penalties.

All are computed from the row's tokens on the device. They keep no state that a preemption could
lose, and they see a token that the host has not received yet.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.engine.runtime.transfer import upload, upload_indices
from octavo.engine.step import RowSetup


class Biases(NamedTuple):
    token_ids: np.ndarray
    values: np.ndarray

    @staticmethod
    def of(biases: Mapping[int, float]) -> "Biases":
        return Biases(np.fromiter(biases, np.int32), np.fromiter(biases.values(), np.float32))


class RowEdits:
    """Arrays, made once: an allow-list may bias every token of the vocabulary."""

    def __init__(self, setup: RowSetup) -> None:
        self.setup = setup
        request = setup.request
        biases = dict(request.params.logit_bias or {})
        biases |= {word[0]: -np.inf for word in request.bad_word_ids if len(word) == 1}
        self.biases = self.early_biases = Biases.of(biases)
        if request.params.min_tokens:
            self.early_biases = Biases.of(biases | dict.fromkeys(setup.stop_token_ids, -np.inf))


class Target(NamedTuple):
    span: int  # its row in the logits
    edits: RowEdits
    length: int  # of the sequence so far

    @property
    def setup(self) -> RowSetup:
        return self.edits.setup


def has_edits(setup: RowSetup) -> bool:
    params = setup.request.params
    bans = params.min_tokens or params.structured_outputs or setup.request.bad_word_ids
    return bool(bans or params.logit_bias or _is_penalised(setup))


def edit_logits(
    logits: Tensor, targets: list[Target], history: Tensor, masks: list[np.ndarray]
) -> None:
    """Change [spans, vocab] logits in place. `history` is the [rows, positions] table of tokens."""
    _add_biases(logits, targets)
    _ban_word_endings(logits, targets, history)
    if penalised := [target for target in targets if _is_penalised(target.setup)]:
        _penalise(logits, penalised, history)
    if masks:
        guided = [t.span for t in targets if t.setup.request.params.structured_outputs]
        _keep_allowed(logits, np.array(guided), np.concatenate(masks))


def _keep_allowed(logits: Tensor, spans: np.ndarray, masks: np.ndarray) -> None:
    """`masks` is [spans, bytes], with a bit per token."""
    device, vocab_size = logits.device, logits.shape[1]
    bits = upload(masks, device)[:, :, None] & upload(1 << np.arange(8, dtype=np.uint8), device)
    indices = upload(spans, device)
    logits[indices] = logits[indices].masked_fill_(bits.flatten(1)[:, :vocab_size] == 0, -torch.inf)


def _is_penalised(setup: RowSetup) -> bool:
    params = setup.request.params
    return bool(
        params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    )


def _num_generated(target: Target) -> int:
    return target.length - len(target.setup.request.prompt_token_ids)


def _add_biases(logits: Tensor, targets: list[Target]) -> None:
    biases = [
        target.edits.early_biases
        if _num_generated(target) < target.setup.request.params.min_tokens
        else target.edits.biases
        for target in targets
    ]
    token_ids, values = map(np.concatenate, zip(*biases, strict=True))
    if values.size:
        spans = np.repeat([t.span for t in targets], [len(each.values) for each in biases])
        cells = upload_indices(logits.device, spans, token_ids)
        logits[tuple(cells)] += upload(values, logits.device)


def _ban_word_endings(logits: Tensor, targets: list[Target], history: Tensor) -> None:
    """Ban the last token of each bad word whose other tokens were just generated."""
    words = [
        (target, word)
        for target in targets
        for word in target.setup.request.bad_word_ids
        if 1 < len(word) <= _num_generated(target) + 1
    ]
    if not words:
        return
    width = max(len(word) for _, word in words)
    indices, rows, positions, padded = upload_indices(
        logits.device,
        np.array([target.span for target, _ in words]),
        np.array([[target.setup.row] for target, _ in words]),
        np.array([np.arange(t.length - width + 1, t.length).clip(0) for t, _ in words]),
        np.array([[-1] * (width - len(word)) + word for _, word in words]),
    )
    stems = padded[:, :-1]  # [words, width - 1], aligned to the right
    begun = ((history[rows, positions] == stems) | (stems < 0)).all(dim=1)
    logits.index_put_(
        (indices, padded[:, -1]), torch.where(begun, -torch.inf, 0.0), accumulate=True
    )


def _penalise(logits: Tensor, targets: list[Target], history: Tensor) -> None:
    """Repetition counts the prompt too, as in transformers; the other two only the output."""
    facts = [(t.span, t.setup.row, t.length - _num_generated(t), t.length) for t in targets]
    indices, rows, prompt_lengths, lengths = upload_indices(logits.device, *np.array(facts).T)
    params = [target.setup.request.params for target in targets]
    penalties = [(p.repetition_penalty, p.frequency_penalty, p.presence_penalty) for p in params]
    repetition, frequency, presence = upload(np.array(penalties, np.float32), logits.device).split(
        1, dim=1
    )

    token_ids = history[rows, : max(target.length for target in targets)].long()
    positions = torch.arange(token_ids.shape[1], device=logits.device)
    known = (positions < lengths[:, None]) & (token_ids >= 0)  # not the virtual ones
    token_ids.clamp_(min=0)
    generated = known & (positions >= prompt_lengths[:, None])
    edited = logits[indices]
    seen = torch.zeros_like(edited).scatter_add_(1, token_ids, known.float()) > 0
    counts = torch.zeros_like(edited).scatter_add_(1, token_ids, generated.float())
    edited = torch.where(
        seen, torch.where(edited > 0, edited / repetition, edited * repetition), edited
    )
    logits[indices] = edited - frequency * counts - presence * (counts > 0)
