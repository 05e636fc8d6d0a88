"""Runs the checks in turn, in a worker that is replaced after a failure and stopped at a deadline.

A faulty kernel breaks its process's CUDA context for good, so the next check needs a new process.
"""

import multiprocessing
import time
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection

import torch

from octavo.bench.gpu.correctness import check_graphs, check_kernels, check_model
from octavo.bench.gpu.speed import Timings
from octavo.engine.runtime.memory import release_memory


def run_session(device: str, only: str, seconds: float) -> int:
    """Prints a line per check, and returns the exit status. A missed speed target is no failure."""
    if device != "cpu" and not torch.cuda.is_available():
        print("torch sees no GPU. --cpu tests this script without one.")
        return 2
    machine = "a CPU: times mean nothing" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"torch {torch.__version__} on {machine}")
    pending = [name for name in _checks(torch.device(device)) if only in name]
    if not pending:
        print(f"No check has {only!r} in its name.")
        return 2
    deadline, num_failed = time.monotonic() + seconds, 0
    while pending and time.monotonic() < deadline:
        num_failed += _run_until_failure(pending, device, deadline)
    for name in pending:
        print(f"SKIP  {name}: out of time")
    return int(bool(num_failed or pending))


def _checks(device: torch.device) -> dict[str, Callable[[], str]]:
    checks: dict[str, Callable[[], str]] = {}
    for dtype, head_dim in (("bfloat16", 128), ("float16", 64), ("float32", 64)):
        checks[f"kernels {dtype}"] = partial(check_kernels, device, dtype, head_dim)
    for shape in ("llama", "gpt2", "t5"):
        for dtype in ("float32", "bfloat16") if device.type == "cuda" else ("float32",):
            checks[f"model {shape} {dtype}"] = partial(check_model, device, shape, dtype)
            checks[f"graphs {shape} {dtype}"] = partial(check_graphs, device, shape, dtype)
    timings = Timings(device)
    return checks | {
        "speed: paged decode attention": timings.paged_decode_attention,
        "speed: prefill attention": timings.prefill_attention,
        "speed: decode 1B": partial(timings.decode, "1B", 0.55),
        "speed: decode 8B": partial(timings.decode, "8B", 0.75),
        "speed: idle between steps": timings.idle,
        "speed: throughput": timings.throughput,  # last, since its peer may be slow
    }


def _run_until_failure(pending: list[str], device: str, deadline: float) -> bool:
    """Takes checks off `pending`, and returns whether one failed."""
    context = multiprocessing.get_context("spawn")
    results, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(list(pending), device, sender))
    worker.start()
    sender.close()
    try:
        while pending and results.poll(max(deadline - time.monotonic(), 0)):
            try:
                passed, report = results.recv()
            except EOFError:
                passed, report = False, "the process crashed"
            print(f"{'ok  ' if passed else 'FAIL'}  {pending.pop(0)}: {report}", flush=True)
            if not passed:
                return True
        return False
    finally:
        worker.kill()
        worker.join()


def _work(names: list[str], device: str, results: Connection) -> None:
    if device != "cpu":
        torch.cuda.set_device(torch.device(device).index or 0)
    checks = _checks(torch.device(device))
    for name in names:
        try:
            results.send((True, checks[name]()))
        except Exception:
            results.send((False, traceback.format_exc(limit=-4)))
            return
        release_memory()
