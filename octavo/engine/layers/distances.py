"""The buckets of a learned bias by distance, as T5 and MPNet have it."""

import math

import torch
from torch import Tensor


def distance_buckets(num_buckets: int, reach: int, causal: bool) -> Tensor:
    """The bucket of each key-minus-query distance in [-reach, reach]."""
    signed = torch.arange(-reach, reach + 1)
    if causal:
        distance = (-signed).clamp(min=0)
        offset = torch.zeros_like(signed)
    else:
        num_buckets //= 2  # for each direction
        distance = signed.abs()
        offset = torch.where(signed > 0, num_buckets, 0)

    # Half of the buckets hold one distance each. The others grow logarithmically, up to `reach`.
    num_exact = num_buckets // 2
    log_ratio = torch.log(distance.clamp(min=1).float() / num_exact) / math.log(reach / num_exact)
    far = num_exact + (log_ratio * (num_buckets - num_exact)).long()
    far = far.clamp(max=num_buckets - 1)
    return offset + torch.where(distance < num_exact, distance, far)
