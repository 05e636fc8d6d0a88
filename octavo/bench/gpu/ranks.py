"""Two ranks: on NCCL and with graphs, or on gloo without a GPU."""

import os
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from octavo.bench.gpu.correctness import SMALL_ENGINE, compare, serve
from octavo.bench.gpu.models import drain, start_engine, submit
from octavo.engine.commands import Ping
from octavo.engine.engine import Engine
from octavo.engine.errors import EngineError
from octavo.engine.runtime.memory import release_memory
from octavo.engine.sampling_params import SamplingParams

_LIMIT_S = 30


def check_results(device: torch.device) -> str:
    engine = _start(device, 2)
    split = serve(engine)
    _close(engine)
    return f"{compare(split, serve(_start(device, 1)), 'float32')} of one rank's"


def check_loss(fault: signal.Signals, cause: str, device: torch.device) -> str:
    is_impatient = device.type == "cpu" and fault == signal.SIGSTOP
    engine = _start(device, 2, **{"stall_timeout_s": 5} if is_impatient else {})
    worker = engine.execute(Ping()).ranks[1]
    submit(engine, [[1]], [SamplingParams(max_tokens=32, ignore_eos=True)])
    engine.step()
    start = time.monotonic()
    os.kill(worker.pid, fault)
    failure = "the request finished without its second rank"
    try:
        drain(engine)
    except EngineError as error:
        failure = str(error)
    _close(engine)
    seconds = time.monotonic() - start
    seen = f"{failure!r} after {seconds:.1f} s"
    assert cause in failure, seen
    assert seconds < _LIMIT_S, seen
    return seen


def _start(device: torch.device, size: int, **options: Any) -> Engine:
    options |= SMALL_ENGINE
    shape = "llama" if device.type == "cuda" else "tiny"
    return start_engine(shape, device, dtype="float32", tensor_parallel_size=size, **options)


def _close(engine: Engine) -> None:
    engine.close()
    assert engine.runner.group.wait_for_abort(timeout=0), "the communicator did not end"
    release_memory()  # it waits for the GPU, so no collective may still be running


CHECKS: dict[str, Callable[[torch.device], str]] = {
    "results": check_results,
    "one is killed": partial(check_loss, signal.SIGKILL, "ended with status"),
    "one is frozen": partial(check_loss, signal.SIGSTOP, "silent"),
}
