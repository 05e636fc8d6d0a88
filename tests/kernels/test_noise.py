"""Users' seeded outputs depend on this function, so it is pinned against plain integers."""

import math

import torch

from octavo.kernels.noise import gumbel_noise

GAMMA, MASK = 0x9E3779B97F4A7C15, 2**64 - 1


def mix(z):
    z &= MASK
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK
    return z ^ z >> 31


def test_noise_is_the_documented_function():
    assert mix(GAMMA) == 0xE220A8397B1DCDAF  # SplitMix64's first output for seed 0
    seeds, positions = [0, 42, -1], [0, 7, 100_000]
    expected = []
    for seed, position in zip(seeds, positions, strict=True):
        key = mix(mix(seed) + GAMMA * (position + 1))
        uniforms = [(mix(key + GAMMA * (token + 1)) >> 1 | 1) / 2**63 for token in range(50)]
        expected.append([-math.log(-math.log1p(-u)) for u in uniforms])
    actual = gumbel_noise(torch.tensor(seeds), torch.tensor(positions), 50)
    torch.testing.assert_close(actual, torch.tensor(expected), rtol=0, atol=1e-5)
