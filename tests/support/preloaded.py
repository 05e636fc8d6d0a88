"""What the fork server of `forking` imports. Nothing here may start OpenMP's threads or CUDA."""

import gc
import sys

gc.disable()

from numba.core.registry import cpu_target  # noqa: E402

import octavo.engine.engine  # noqa: E402
import octavo.kernels.cpu.backend  # noqa: E402, F401

assert "transformers" not in sys.modules  # it would double the time that an engine takes to start
cpu_target.target_context.refresh()  # Numba does this before it loads its first cached kernel
gc.freeze()
gc.enable()
