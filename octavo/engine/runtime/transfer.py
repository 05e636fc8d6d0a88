"""Copies between host and device that never make the host wait.

torch keeps a pinned buffer out of circulation until the copy that uses it has finished, so steps in
flight cannot overwrite each other's staging memory.
"""

import time
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from octavo.kernels.collectives import Group

_POLL_S = 5e-5


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return _move(array.copy(), device)


def upload_indices(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """Several arrays as int32, in one copy."""
    packed = np.concatenate([array.ravel() for array in arrays], dtype=np.int32)
    parts = _move(packed, device).split_with_sizes([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


def download(
    outputs: Iterable[Iterable[Tensor]], device: torch.device, group: Group
) -> Callable[[], list[list[np.ndarray]]]:
    """Start copying. The result waits once, for these copies and not for work launched later."""
    # One at a time: an iterator's tensors need not all fit on the device.
    copies = [[tensor.to("cpu", non_blocking=True) for tensor in output] for output in outputs]
    wait_for_copies = fence(device, group)

    def wait() -> list[list[np.ndarray]]:
        wait_for_copies()
        is_pinned = device.type == "cuda"  # then another copy hands that memory back
        return [[np.array(copy.numpy(), copy=is_pinned) for copy in output] for output in copies]

    return wait


def fence(device: torch.device, group: Group) -> Callable[[], None]:
    """The result waits for all that has been launched so far, unless a rank is lost meanwhile."""
    if device.type == "cpu":
        return group.check
    done = torch.cuda.Event()
    done.record()
    if group.size == 1:
        return done.synchronize

    def poll() -> None:
        # A collective that lacks a rank never ends, and CUDA has no wait that can be interrupted.
        while not group.aborted and not done.query():
            time.sleep(_POLL_S)
        group.check()

    return poll


def _move(array: np.ndarray, device: torch.device) -> Tensor:
    """On a CPU, the tensor shares the array's memory."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
