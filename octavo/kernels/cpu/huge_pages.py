"""Memory for weights and KV, in pages of 2 MiB where Linux gives them to those who ask.

Small pages would cost a fault for every head of a new block, and a TLB miss for each that is read.
"""

import math

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 4096


def empty(size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """NumPy asks for them from 4 MiB on, and torch does not."""
    num_bytes = math.prod(size) * dtype.itemsize
    memory = np.empty(num_bytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return torch.from_numpy(memory[start : start + num_bytes]).view(dtype).view(size)
