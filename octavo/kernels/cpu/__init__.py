"""The CPU backend: Numba kernels over one explicitly vectorised matrix tile."""
