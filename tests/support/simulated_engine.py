"""An `LLM` on the simulated GPU, and what must hold whatever it serves."""

import os
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from unittest.mock import patch

import numpy as np
import pytest

from octavo import LLM
from octavo.engine.runtime import warmup

needs_interpreter = pytest.mark.skipif(
    find_spec("triton") is None or os.environ.get("TRITON_INTERPRET") != "1",
    reason="the simulated GPU runs Triton's interpreter",
)

# Every graph costs the interpreter a forward pass.
SMALL = {
    "max_num_seqs": 4,
    "max_num_batched_tokens": 8,
    "max_model_len": 40,
    "block_size": 4,
    "num_kv_blocks": 40,
    "enable_lora": False,
}


class SimulatedLLM:
    def __init__(self, model, device="cuda", capacity=2**30, thorough=False, **options):
        from tests.support.simulated_cuda import SimulatedCuda

        self.gpu = SimulatedCuda(capacity)
        self._model = model
        self._options = SMALL | options
        with self.gpu.installed(), nullcontext() if thorough else _quick_start(self.gpu):
            self.llm = LLM(model, device=device, **self._options)
        self.engine = self.llm._engine

    @contextmanager
    def serving(self):
        """Inside, the host may wait once a step, for an event. Nothing may compile or capture."""
        counts = self.gpu.count_afresh()
        runner = self.engine.runner
        with self.gpu.installed(), ExitStack() as stack:
            launches = [
                stack.enter_context(patch.object(each, "launch", wraps=each.launch))
                for each in filter(None, (runner, runner.draft))
            ]
            yield counts
        num_steps = sum(launch.call_count for launch in launches)
        assert not counts.stalls, f"the host waits while serving: {', '.join(counts.stalls)}"
        assert counts.event_waits <= num_steps, "the host waits twice in a step"
        assert not counts.compiled, f"kernels compile while serving: {', '.join(counts.compiled)}"
        assert not counts.captures, "a graph is captured while serving"

    def check(self, work):
        """`work(llm)` must give the CPU's outputs. Returns what the device counted meanwhile."""
        with self.serving() as counts:
            actual = work(self.llm)
        with LLM(self._model, device="cpu", **self._options) as on_cpu:
            expected = work(on_cpu)
        for ours, theirs in zip(actual, expected, strict=True):
            assert _tokens(ours) == _tokens(theirs), "tokens differ from the CPU's"
            gap = np.abs(_numbers(ours) - _numbers(theirs)).max()
            assert gap < 1e-4, f"numbers differ from the CPU's by {gap:.2g}"
        return counts


@contextmanager
def _quick_start(gpu):
    """Most of a start is work whose results nobody reads, and the interpreter is slow.

    The engine's own checks are left out too, so a fault has to show in what it serves.
    """
    with (
        patch.object(warmup, "_run", gpu.dry_run()(warmup._run)),
        patch.object(warmup, "check_kernels"),
        patch.object(warmup, "check_graphs"),
    ):
        yield


def _tokens(output):
    return [sample.token_ids for sample in output.outputs]


def _numbers(output):
    arrays = [output.prompt_logits]
    scores = [output.prompt_logprobs]
    for sample in output.outputs:
        arrays.append(sample.logits)
        scores.append(sample.logprobs)
    arrays += [each.arrays.logprobs for each in scores if each is not None]
    numbers = np.concatenate([array.ravel() for array in arrays if array is not None])
    return np.nan_to_num(numbers, nan=np.inf, neginf=-1e9)
