"""The Triton backend, the default on CUDA."""
