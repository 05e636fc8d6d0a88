"""Fills Numba's disk cache, so that test processes do not each compile the same CPU kernels.

As a program: python -m tests.support.compile_kernels
"""

import torch

from octavo.kernels import load_kernels
from octavo.kernels.conformance import CASES, Setup, run
from octavo.kernels.interface import CacheShape, LinearSpec
from octavo.kernels.packing import Packing
from tests.support.devices import CPU

if __name__ == "__main__":
    kernels = load_kernels("cpu", CPU)
    shape = CacheShape(block_size=16, kv_heads=2, head_dim=64)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for case in CASES:
            run(case, kernels, Setup(6, shape, dtype, CPU))
        # The products that no case has: a weight in the model's own type, and int8 on both sides.
        for packing in (None, Packing("int8", may_round_inputs=True)):
            linear = kernels.allocate_linear(LinearSpec(16, 32, False, dtype, dtype, CPU, packing))
            linear(torch.zeros(1, 32, dtype=dtype))
