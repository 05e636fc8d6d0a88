"""Tensors in, tensors out: one interface with a reference, a CPU and a Triton backend."""

from octavo.kernels.interface import Kernels


def load_kernels(backend: str) -> Kernels:
    """Import only the backend asked for: Numba and Triton are both slow to load."""
    match backend:
        case "reference":
            from octavo.kernels.reference import ReferenceKernels

            return ReferenceKernels()
        case "cpu":
            from octavo.kernels.cpu.backend import CpuKernels

            return CpuKernels()
        case "triton":
            from octavo.kernels.triton.backend import TritonKernels

            return TritonKernels()
    raise ValueError(f"unknown kernel backend {backend!r}")
