"""Copies between host and device that never make the host wait.

torch keeps a pinned buffer out of circulation until the copy that uses it has finished, so steps in
flight cannot overwrite each other's staging memory.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return _move(array.copy(), device)


def upload_indices(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """Several arrays as int32, in one copy."""
    packed = np.concatenate([array.ravel() for array in arrays], dtype=np.int32)
    parts = _move(packed, device).split_with_sizes([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


def download(tensors: Iterable[Tensor]) -> Callable[[], list[np.ndarray]]:
    """Start copying. The result waits for these copies alone, not for work launched later."""
    copies = []
    on_gpu = False
    for tensor in tensors:  # one at a time: an iterator's tensors need not all fit on the device
        copies.append(tensor.to("cpu", non_blocking=True))
        on_gpu = tensor.is_cuda
    if not on_gpu:
        return lambda: [copy.numpy() for copy in copies]
    done = torch.cuda.Event()
    done.record()

    def wait() -> list[np.ndarray]:
        done.synchronize()
        return [copy.numpy().copy() for copy in copies]  # hands the pinned memory back

    return wait


def _move(array: np.ndarray, device: torch.device) -> Tensor:
    """On a CPU, the tensor shares the array's memory."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
