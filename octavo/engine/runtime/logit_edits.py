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

_CELLS_PER_SLICE = 2**23


class Biases(NamedTuple):
    token_ids: np.ndarray
    values: np.ndarray

    @staticmethod
    def of(biases: Mapping[int, float]) -> "Biases":
        return Biases(np.fromiter(biases, np.int32), np.fromiter(biases.values(), np.float32))


class RowEdits:
    """A row's biases as arrays, made once: an allow-list may bias the whole vocabulary."""

    def __init__(self, setup: RowSetup) -> None:
        self.setup = setup
        request = setup.request
        biases = dict(request.params.logit_bias or {})
        biases |= {word[0]: -np.inf for word in request.bad_word_ids if len(word) == 1}
        self.biases = Biases.of(biases)
        self.biases_before_min_tokens = self.biases
        if request.params.min_tokens:
            stop_bans = dict.fromkeys(setup.stop_token_ids, -np.inf)
            self.biases_before_min_tokens = Biases.of(biases | stop_bans)


class Target(NamedTuple):
    """A row of logits that is to be edited."""

    span: int  # its row in the logits
    edits: RowEdits
    length: int  # of the sequence so far

    @property
    def setup(self) -> RowSetup:
        return self.edits.setup

    @property
    def prompt_length(self) -> int:
        return len(self.setup.request.prompt_token_ids)

    @property
    def num_generated(self) -> int:
        return self.length - self.prompt_length

    @property
    def biases(self) -> Biases:
        if self.num_generated < self.setup.request.params.min_tokens:
            return self.edits.biases_before_min_tokens
        return self.edits.biases


def has_edits(setup: RowSetup) -> bool:
    params = setup.request.params
    bans = params.min_tokens or setup.request.is_guided or setup.request.bad_word_ids
    return bool(bans or params.logit_bias or _is_penalised(setup))


def edit_logits(
    logits: Tensor, targets: list[Target], history: Tensor, masks: list[np.ndarray]
) -> None:
    """Change [spans, vocab] logits in place. `history` is the [rows, positions] table of tokens."""
    # In slices, since an edit takes several times the memory of its logits, or of its history.
    widest = max(logits.shape[1], *(target.length for target in targets))
    slice_rows = max(1, _CELLS_PER_SLICE // widest)
    for start in range(0, len(targets), slice_rows):
        some = targets[start : start + slice_rows]
        _add_biases(logits, some)
        _ban_word_endings(logits, some, history)
        penalised = [target for target in some if _is_penalised(target.setup)]
        if penalised:
            _penalise(logits, penalised, history)
    if masks:
        guided = [t.span for t in targets if t.setup.request.is_guided]
        _keep_allowed(logits, np.array(guided), np.concatenate(masks))


def _keep_allowed(logits: Tensor, spans: np.ndarray, masks: np.ndarray) -> None:
    """`masks` is [spans, bytes], with a bit per token."""
    device = logits.device
    bit_values = upload(1 << np.arange(8, dtype=np.uint8), device)
    bits = upload(masks, device)[:, :, None] & bit_values  # [spans, bytes, 8]
    banned = bits.flatten(1)[:, : logits.shape[1]] == 0  # [spans, vocab]
    indices = upload(spans, device)
    logits[indices] = logits[indices].masked_fill_(banned, -torch.inf)


def _is_penalised(setup: RowSetup) -> bool:
    params = setup.request.params
    return bool(
        params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    )


def _add_biases(logits: Tensor, targets: list[Target]) -> None:
    biases = [target.biases for target in targets]
    values = np.concatenate([each.values for each in biases])
    if not values.size:
        return
    spans = np.repeat([target.span for target in targets], [len(each.values) for each in biases])
    token_ids = np.concatenate([each.token_ids for each in biases])
    rows, columns = upload_indices(logits.device, spans, token_ids)
    logits[rows, columns] += upload(values, logits.device)


def _ban_word_endings(logits: Tensor, targets: list[Target], history: Tensor) -> None:
    """Ban the last token of each bad word whose other tokens were just generated."""
    words = []
    owners = []
    for target in targets:
        for word in target.setup.request.bad_word_ids:
            if 1 < len(word) <= target.num_generated + 1:  # a word of one token is a bias
                words.append(word)
                owners.append(target)
    if not words:
        return
    width = max(map(len, words))
    lengths = np.array([target.length for target in owners])
    last_positions = (lengths[:, None] + np.arange(1 - width, 0)).clip(0)  # [words, width - 1]
    spans, rows, positions, padded = upload_indices(
        logits.device,
        np.array([target.span for target in owners]),
        np.array([[target.setup.row] for target in owners]),
        last_positions,
        np.array([[-1] * (width - len(word)) + word for word in words]),
    )
    prefixes = padded[:, :-1]  # [words, width - 1], aligned to the right
    last_tokens = padded[:, -1]
    is_padding = prefixes < 0
    matches = ((history[rows, positions] == prefixes) | is_padding).all(dim=1)
    bans = torch.where(matches, -torch.inf, 0.0)
    logits.index_put_((spans, last_tokens), bans, accumulate=True)  # words may share an ending


def _penalise(logits: Tensor, targets: list[Target], history: Tensor) -> None:
    """Repetition counts the prompt too, as in transformers; the other two only the output."""
    device = logits.device
    table = np.array([(t.span, t.setup.row, t.prompt_length, t.length) for t in targets])
    spans, rows, prompt_lengths, lengths = upload_indices(device, *table.T)
    params = [target.setup.request.params for target in targets]
    penalties = np.array(
        [(p.repetition_penalty, p.frequency_penalty, p.presence_penalty) for p in params],
        np.float32,
    )
    repetition, frequency, presence = upload(penalties, device).split(1, dim=1)  # [targets, 1]

    longest = max(target.length for target in targets)
    token_ids = history[rows, :longest].long()  # [targets, positions]
    positions = torch.arange(token_ids.shape[1], device=device)
    is_real = (positions < lengths[:, None]) & (token_ids >= 0)  # a virtual token's id is -1
    is_generated = is_real & (positions >= prompt_lengths[:, None])
    token_ids.clamp_(min=0)

    edited = logits[spans]  # [targets, vocab]
    seen = torch.zeros_like(edited).scatter_add_(1, token_ids, is_real.float()) > 0
    counts = torch.zeros_like(edited).scatter_add_(1, token_ids, is_generated.float())
    lowered = torch.where(edited > 0, edited / repetition, edited * repetition)
    edited = torch.where(seen, lowered, edited)
    logits[spans] = edited - frequency * counts - presence * (counts > 0)
