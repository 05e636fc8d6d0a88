"""Tensors in, tensors out: one interface with a reference, a CPU and a Triton backend."""

import torch

from octavo.kernels.interface import Kernels


def load_kernels(backend: str, device: torch.device, batch_invariant: bool = False) -> Kernels:
    """Import only the backend asked for: Numba and Triton are both slow to load.

    With `batch_invariant`, no row's result depends on the others. The reference cannot promise it.
    """
    match backend:
        case "reference" if not batch_invariant:
            from octavo.kernels.reference.backend import ReferenceKernels

            return ReferenceKernels()
        case "cpu":
            from octavo.kernels.cpu.backend import CpuKernels

            return CpuKernels(batch_invariant)
        case "triton":
            from octavo.kernels.triton.backend import InvariantTritonKernels, TritonKernels
            from octavo.kernels.triton.tiles import load_tiles

            kind = InvariantTritonKernels if batch_invariant else TritonKernels
            return kind(load_tiles(device))
    raise ValueError(f"there is no kernel backend {backend!r} with {batch_invariant=}")
