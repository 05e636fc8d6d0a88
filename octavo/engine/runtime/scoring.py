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
    """Score one token in each row of [rows, vocab] float32 logits. Tied tokens share a rank."""
    logprobs = logits.log_softmax(dim=-1)
    ids = token_ids.long()[:, None]
    ranks = (logprobs > logprobs.gather(1, ids)).sum(dim=-1, dtype=torch.int32) + 1
    if top_k:
        ids = torch.cat([ids, logprobs.topk(top_k, dim=-1).indices], dim=1)
    return DeviceScores(ids.int(), logprobs.gather(1, ids), ranks)
