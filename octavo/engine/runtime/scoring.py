"""Logprobs, ranks and best alternatives, computed on the device from [rows, vocab] logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from octavo.kernels.interface import Kernels


class DeviceScores(NamedTuple):
    """`TokenScores` before it is downloaded."""

    token_ids: Tensor
    logprobs: Tensor
    ranks: Tensor


def score_tokens(kernels: Kernels, logits: Tensor, token_ids: Tensor, top_k: int) -> DeviceScores:
    """Score one token in each row. Tied tokens share a rank.

    A virtual token of a prompt table has the id -1, and gets a logprob of 0.
    """
    ids = token_ids.long()[:, None]
    if top_k:
        ids = torch.cat([ids, kernels.top_tokens(logits, top_k)], dim=1)
    chosen = logits.gather(1, ids.clamp(min=0))
    survey = kernels.survey(logits, chosen[:, 0])
    logprobs = survey.logprobs(chosen).where(ids >= 0, 0)  # [rows, 1 + top_k]
    return DeviceScores(ids.int(), logprobs, ranks=survey.num_above + 1)


def all_logprobs(kernels: Kernels, logits: Tensor) -> Tensor:
    return kernels.survey(logits, logits[:, 0]).logprobs(logits)


def best_candidates(kernels: Kernels, logits: Tensor, count: int) -> list[Tensor]:
    """The fields of `Candidates`, each [beams, count]. Without edits, scores are logprobs."""
    token_ids = kernels.top_tokens(logits, count)
    best = logits.gather(1, token_ids)
    logprobs = kernels.survey(logits, best[:, 0]).logprobs(best)
    ranks = torch.searchsorted(-best, -best) + 1  # tied tokens share the first one's
    return [token_ids, logprobs, logprobs, ranks]


def best_edited_candidates(
    kernels: Kernels, scores: Tensor, logits: Tensor, is_edited: Tensor, count: int
) -> list[Tensor]:
    """The same. An edited row's `scores` are its logprobs after bias, bans and penalties."""
    token_ids = kernels.top_tokens(scores, count)
    raw = logits.gather(1, token_ids)
    surveys = [kernels.survey(logits, column) for column in raw.T]
    ranks = torch.stack([survey.num_above for survey in surveys], dim=1) + 1
    logprobs = surveys[0].logprobs(raw)
    best_scores = torch.where(is_edited[:, None], scores.gather(1, token_ids), logprobs)
    return [token_ids, best_scores, logprobs, ranks]
