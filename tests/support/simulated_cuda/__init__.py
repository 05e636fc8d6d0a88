"""A CUDA device simulated on the CPU, so that every commit runs the GPU path.

    gpu = SimulatedCuda()
    with gpu.installed():
        engine = Engine(EngineConfig(model, device="cuda"))

A device tensor is a CPU tensor in memory that the simulator handed out. Its operations, and
Triton's launches, join a queue that runs only when the host waits: the latest moment that CUDA
allows. A graph is such a queue, kept. New memory is filled with NaN and -1.

It does not model NCCL, several streams or threads, races inside a kernel, fragmentation, cuBLAS's
rounding or time. It uses private parts of torch and Triton, whose interpreter must be on.
"""

from tests.support.simulated_cuda.hardware import SimulatedCudaError
from tests.support.simulated_cuda.simulator import SimulatedCuda

__all__ = ["SimulatedCuda", "SimulatedCudaError"]
