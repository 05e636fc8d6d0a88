"""Runs each part of the check in a process of its own, and keeps the report.

A faulty kernel breaks its process's CUDA context for good, and a hung one never gives it back.
"""

import json
import multiprocessing
import os
import platform
import signal
import time
import traceback
from contextlib import suppress
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import octavo
from octavo.bench.gpu.parts import Needs, Part, list_parts
from octavo.kernels.triton.tiles import load_tiles, table_path

_REPORT_VERSION = 1
_PART_LIMIT_S = 300
_EXIT_WAIT_S = 30  # a driver can hold up a process that ends


def run_session(device: torch.device, only: str, tune: bool, seconds: float, report: Path) -> int:
    """Prints a line per part, and returns the exit status. A missed speed target is no failure."""
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        print(f"torch sees no GPU {device}. --cpu tests this script without one.")
        return 2
    parts = {name: part for name, part in list_parts(device, tune).items() if only in name}
    if not parts:
        print(f"No part has {only!r} in its name.")
        return 2
    try:
        load_tiles(device)
    except ValueError as error:
        print(error)
        return 2
    machine = _describe_machine(device)
    print(f"torch {machine['torch']} on {machine['device']}")
    results: list[dict[str, Any]] = []
    _write_report(report, machine, results, device)  # a bad path should not cost a whole run
    deadline = time.monotonic() + seconds
    for name, part in parts.items():
        start = time.monotonic()
        status, detail = run_apart(part, device, min(deadline - start, _PART_LIMIT_S))
        print(f"{status:4}  {name}: {detail}", flush=True)
        took = round(time.monotonic() - start, 1)
        results.append({"name": name, "status": status, "seconds": took, "detail": detail})
        _write_report(report, machine, results, device)
    print(f"The report is in {report}.")
    return int(any(result["status"] in ("FAIL", "SKIP") for result in results))


def run_apart(part: Part | Needs, device: torch.device, seconds: float) -> tuple[str, str]:
    """Its status, and what it said."""
    if isinstance(part, Needs):
        return "n/a", f"it needs {part.what}"
    if seconds <= 0:
        return "SKIP", "out of time"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # the imports take longer than most parts
    results, sender = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(part, device, seconds, sender))
    process.start()
    sender.close()
    assert process.pid is not None
    try:
        if not results.poll(seconds):
            return "FAIL", f"it had not finished after {seconds:.0f} s"
        outcome: tuple[str, str] = results.recv()
        return outcome
    except EOFError:
        process.join(_EXIT_WAIT_S)
        return "FAIL", f"its process ended with status {process.exitcode}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any ranks that it has started
        process.kill()
        process.join(_EXIT_WAIT_S)
        results.close()


def _work(part: Part, device: torch.device, seconds: float, results: Connection) -> None:
    os.setsid()
    signal.alarm(int(seconds) + _EXIT_WAIT_S)  # even if the check itself is killed meanwhile
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)
        results.send(("ok", part()))
    except Exception:
        results.send(("FAIL", traceback.format_exc(limit=-6)))


def _describe_machine(device: torch.device) -> dict[str, Any]:
    is_gpu = device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(device) if is_gpu else "a CPU: times mean nothing",
        "gpus": torch.cuda.device_count(),
        "cuda": torch.version.cuda,
        "python": platform.python_version(),
        "octavo": octavo.__version__,
        **{name: version(name) for name in ("torch", "triton", "transformers", "numpy")},
    }


def _write_report(
    path: Path, machine: dict[str, Any], results: list[dict[str, Any]], device: torch.device
) -> None:
    table = table_path(device)
    tables = {table.name: json.loads(table.read_bytes())} if table.exists() else {}
    report = {"version": _REPORT_VERSION, "machine": machine, "parts": results, "tiles": tables}
    path.write_text(json.dumps(report, indent=2) + "\n")
