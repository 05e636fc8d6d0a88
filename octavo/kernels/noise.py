"""Sampling noise as a pure function of (seed, position, token id).

A seeded request therefore ignores its batch, survives preemption and can move to another
replica. Every backend implements this same function, and changing it changes users' outputs:

    key     = mix(mix(seed) + GAMMA * (position + 1))
    bits    = mix(key + GAMMA * (token + 1))            # the SplitMix64 stream of `key`
    uniform = min(((bits >> 1) | 1) / 2**63, MAX_UNIFORM)
    noise   = -log(-log(1 - uniform))

The winning noise comes from uniforms near 0, where float32 is dense, so rare tokens keep their
right probability in a large vocabulary.
"""

import torch
from torch import Tensor

GAMMA = 0x9E3779B97F4A7C15
MULTIPLIER_1 = 0xBF58476D1CE4E5B9
MULTIPLIER_2 = 0x94D049BB133111EB
MAX_UNIFORM = 1 - 2**-24


def gumbel_noise(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """[rows] seeds and positions -> [rows, vocab] float32."""
    keys = _mix(_mix(seeds) + _signed(GAMMA) * (positions.long() + 1))
    counters = torch.arange(1, vocab_size + 1, device=seeds.device)
    bits = _mix(keys[:, None] + _signed(GAMMA) * counters)
    nonzero_bits = _shift_right(bits, 1) | 1
    uniform = (nonzero_bits.float() * 2.0**-63).clamp_(max=MAX_UNIFORM)
    return -torch.log(-torch.log1p(-uniform))


def _mix(z: Tensor) -> Tensor:
    z = (z ^ _shift_right(z, 30)) * _signed(MULTIPLIER_1)
    z = (z ^ _shift_right(z, 27)) * _signed(MULTIPLIER_2)
    return z ^ _shift_right(z, 31)


# torch has no uint64 arithmetic. Sums and products of int64 wrap to the same bits.
def _signed(value: int) -> int:
    return value - 2**64


def _shift_right(z: Tensor, bits: int) -> Tensor:
    """A logical shift: int64's own would copy the sign bit."""
    return (z >> bits) & ((1 << (64 - bits)) - 1)
