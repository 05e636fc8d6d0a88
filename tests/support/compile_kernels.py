"""Fills Numba's disk cache, so that test processes do not each compile the same CPU kernels.

As a program: python -m tests.support.compile_kernels
"""

import torch

from octavo.kernels import load_kernels
from octavo.kernels.conformance import CASES, Setup, run
from octavo.kernels.interface import CacheShape
from tests.support.devices import CPU

if __name__ == "__main__":
    shape = CacheShape(block_size=16, kv_heads=2, head_dim=64)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for case in CASES:
            run(case, load_kernels("cpu", CPU), Setup(6, shape, dtype, CPU))
