"""`scripts/test --lowest` runs the real Triton 3.6. Here, the one line that matters is put back."""

from functools import partial

import pytest
import torch

from octavo.kernels import load_kernels
from octavo.kernels.conformance import Setup, check
from octavo.kernels.interface import CacheShape
from tests.support.devices import CPU
from tests.support.simulated_engine import needs_interpreter


@pytest.mark.slow
@needs_interpreter
def test_loops_run_in_the_interpreter_of_triton_3_6(monkeypatch):
    import triton
    from triton.runtime import interpreter

    from octavo.kernels.triton.interpreter import mend_interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def as_in_3_6(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data))

    setup = Setup(2, CacheShape(4, 1, 16), torch.float32, CPU)
    attend = partial(check, "attention brief", load_kernels("triton", CPU), setup)

    builder = interpreter.InterpreterBuilder
    monkeypatch.setattr(builder, "create_dot", builder.create_dot)  # so that it is restored
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", as_in_3_6)
    with pytest.raises(interpreter.InterpreterError, match="0-dimensional"):
        attend()
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    mend_interpreter()
    attend()
