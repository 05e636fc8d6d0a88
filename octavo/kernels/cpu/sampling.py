"""Top-k, top-p and Gumbel-max, without sorting the vocabulary or drawing noise that cannot win."""

import heapq
import math

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from octavo.kernels.cpu.jit import exp, helper, kernel, prange
from octavo.kernels.noise import GAMMA, MAX_UNIFORM, MULTIPLIER_1, MULTIPLIER_2

# A histogram of how far each score lies below the best. The last bucket takes all the rest.
_BUCKETS = 4096
_BUCKETS_PER_UNIT = 64


@kernel
def cutoffs(out: np.ndarray, scores: np.ndarray, top_k: np.ndarray, top_p: np.ndarray) -> None:
    for row in prange(len(out)):
        out[row] = _cutoff(scores[row], top_k[row], top_p[row])


@helper
def _cutoff(scores: np.ndarray, top_k: int, top_p: float) -> float:
    buckets = np.empty(len(scores), np.int32)
    for i in range(len(scores)):
        depth = -scores[i] * np.float32(_BUCKETS_PER_UNIT)
        buckets[i] = np.int32(depth if 0 <= depth < _BUCKETS else np.float32(_BUCKETS - 1))

    # Top-k counts tokens, so each weighs 1.
    weights = np.ones(len(scores), np.float32)
    kth = np.float32(-np.inf)
    if top_k < len(scores):
        kth = np.float32(_lowest_needed(scores, buckets, weights, float(top_k), 0.0))
    if top_p >= 1:
        return float(kth)

    # Top-p weighs the survivors by their probability.
    for i in range(len(scores)):
        weight = exp(scores[i])
        weights[i] = weight if scores[i] >= kth else np.float32(0)
    top_p_cutoff = _lowest_needed(scores, buckets, weights, 0.0, top_p)
    return max(float(kth), float(top_p_cutoff))


@helper
def _lowest_needed(
    scores: np.ndarray, buckets: np.ndarray, weights: np.ndarray, amount: float, share: float
) -> float:
    """The score at which the weights, summed best first, reach `amount` plus `share` of all."""
    histogram = np.zeros(_BUCKETS)
    for i in range(len(scores)):
        histogram[np.uint32(buckets[i])] += weights[i]
    target = amount + share * histogram.sum()
    total = 0.0
    bucket = 0
    while bucket < _BUCKETS - 1 and total + histogram[bucket] < target:
        total += histogram[bucket]
        bucket += 1

    # Only the bucket in which the target is reached needs sorting.
    members = [(-scores[i], weights[i]) for i in range(len(scores)) if buckets[i] == bucket]
    heapq.heapify(members)
    while members:
        negated, weight = heapq.heappop(members)
        total += weight
        if total >= target or not members:
            return -negated
    return -np.inf


@kernel
def gumbel_argmax(
    out: np.ndarray,
    scores: np.ndarray,
    floors: np.ndarray,
    seeds: np.ndarray,
    positions: np.ndarray,
) -> None:
    for row in prange(len(out)):
        out[row] = _draw(scores[row], floors[row], np.uint64(seeds[row]), positions[row])


@helper
def _draw(scores: np.ndarray, floor: float, seed: np.uint64, position: int) -> int:
    key = _mix(_mix(seed) + np.uint64(GAMMA) * np.uint64(position + 1))
    best = -np.inf
    winner = 0
    for token in range(len(scores)):
        if scores[token] < floor:
            continue
        bits = _mix(key + np.uint64(GAMMA) * np.uint64(token + 1))
        # The noise is below -log(uniform), which the leading zeros bound without a logarithm.
        halvings = np.intp(leading_zeros(bits | np.uint64(1)) + np.uint64(1))
        upper_bound = scores[token] + halvings * math.log(2)
        if upper_bound > best:
            uniform = float(np.float32((bits >> np.uint64(1)) | np.uint64(1))) * 2.0**-63
            noisy = scores[token] - math.log(-math.log1p(-min(uniform, MAX_UNIFORM)))
            if noisy > best:
                best = noisy
                winner = token
    return winner


@helper
def _mix(z: np.uint64) -> np.uint64:
    z = (z ^ (z >> np.uint64(30))) * np.uint64(MULTIPLIER_1)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(MULTIPLIER_2)
    return z ^ (z >> np.uint64(31))
