"""Two ranks: on NCCL and with graphs, or on gloo without a GPU."""

import os
import signal
import time
from collections.abc import Callable
from functools import partial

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
    start = time.monotonic()
    engine.close()
    seconds = time.monotonic() - start
    assert seconds < _LIMIT_S, f"closing took {seconds:.0f} s"
    agreement = compare(split, serve(_start(device, 1)), "float32")
    return f"{agreement} of one rank's; closed in {seconds:.1f} s"


def check_loss(fault: signal.Signals, device: torch.device) -> str:
    engine = _start(device, 2)
    worker = engine.execute(Ping()).ranks[1]
    submit(engine, [[1]], [SamplingParams(max_tokens=32, ignore_eos=True)])
    engine.step()
    start = time.monotonic()
    os.kill(worker.pid, fault)
    try:
        drain(engine)
    except EngineError as error:
        engine.close()
        release_memory()  # it waits for the GPU, so no collective may still be running
        seen = f"{str(error)!r} after {time.monotonic() - start:.1f} s"
        assert time.monotonic() - start < _LIMIT_S, seen
        return seen
    raise AssertionError("the request finished without its second rank")


def _start(device: torch.device, size: int) -> Engine:
    impatient = {} if device.type == "cuda" else {"stall_timeout_s": 5}
    options = SMALL_ENGINE | impatient
    return start_engine("llama", device, dtype="float32", tensor_parallel_size=size, **options)


CHECKS: dict[str, Callable[[torch.device], str]] = {
    "results": check_results,
    "one is killed": partial(check_loss, signal.SIGKILL),
    "one is frozen": partial(check_loss, signal.SIGSTOP),
}
