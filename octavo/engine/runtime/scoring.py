"""Logprobs, ranks and best alternatives, computed on the device."""

from typing import NamedTuple

import torch
from torch import Tensor


class DeviceScores(NamedTuple):
    """`TokenScores` before it is downloaded."""

    token_ids: Tensor
    logprobs: Tensor
    ranks: Tensor


def score_tokens(logits: Tensor, token_ids: Tensor, top_k: int) -> DeviceScores:
    """Score one token in each row of [rows, vocab] float32 logits. Tied tokens share a rank.

    A virtual token's id is -1 here, and stays so. It gets a logprob of 0.
    """
    logprobs = logits.log_softmax(dim=-1)
    ids = token_ids.long()[:, None]
    ranks = (logprobs > logprobs.gather(1, ids.clamp(min=0))).sum(dim=-1, dtype=torch.int32) + 1
    if top_k:
        ids = torch.cat([ids, logprobs.topk(top_k, dim=-1).indices], dim=1)
    return DeviceScores(ids.int(), logprobs.gather(1, ids.clamp(min=0)).where(ids >= 0, 0), ranks)


def best_candidates(scores: Tensor, logprobs: Tensor, count: int, edited: bool) -> list[Tensor]:
    """The fields of `Candidates`. Unless `edited`, the two [beams, vocab] inputs are equal."""
    best, token_ids = scores.topk(count, dim=-1)
    raw = logprobs.gather(1, token_ids)
    if edited:
        better = torch.stack([(logprobs > each[:, None]).sum(dim=-1) for each in raw.T], dim=1)
    else:
        better = torch.searchsorted(-raw, -raw)
    return [token_ids, best, raw, better + 1]
