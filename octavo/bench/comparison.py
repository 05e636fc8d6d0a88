"""Times Octavo and its baselines on one workload, in turns, and compares their outputs."""

import multiprocessing
import resource
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np

from octavo.bench.setting import Setting
from octavo.bench.timing import Output, Timed
from octavo.bench.workloads import WORKLOADS, Job, warm_up_job

# By the name that `--peer` takes.
BASELINES = {
    "openvino": "openvino",
    "llama.cpp": "llama.cpp",
    "ctranslate2": "ctranslate2",
    "generate": "transformers generate",
    "batching": "transformers batching",
}

# The workloads and precisions that an engine lacks. `choices` scores, and `seq2seq` encodes.
_CANNOT_RUN = {
    "openvino": {"seq2seq"},
    "llama.cpp": {"choices", "seq2seq"},
    "ctranslate2": {"bfloat16"},  # on a CPU
    "transformers generate": {"int8"},
    "transformers batching": {"choices", "seq2seq", "int8"},
}
_LOGPROB_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Measurement:
    workload: str
    engine: str  # "octavo", or a baseline
    seconds: float  # the median
    ratio: float  # its time over Octavo's
    floor_share: float  # the hardware's least time over its own
    num_agreeing: int  # jobs whose output is Octavo's
    num_jobs: int
    peak_bytes: int  # resident, weights and KV cache included

    def to_json(self) -> dict[str, Any]:
        """Users' scripts know the engine as "contender"."""
        fields = asdict(self)
        return {"workload": fields.pop("workload"), "contender": fields.pop("engine"), **fields}


class _Run(NamedTuple):
    seconds: float
    outputs: list[Output]
    peak_bytes: int


def measure(
    workload: str, baselines: Sequence[str], setting: Setting, seed: int, repeats: int
) -> list[Measurement]:
    """Octavo's comes first."""
    model = _model_of(workload, setting)
    jobs = WORKLOADS[workload].jobs(Random(seed))
    engines = ["octavo", *(name for name in baselines if can_run(name, workload, setting))]
    with fresh_process() as process:  # or a converter's memory would count as its engine's
        folders = process.submit(_convert, engines, model, setting).result()
    runs: dict[str, list[_Run]] = {engine: [] for engine in engines}
    with ExitStack() as stack:
        processes = {engine: stack.enter_context(fresh_process()) for engine in runs}
        for _ in range(repeats):
            for engine, process in processes.items():
                run = process.submit(_run, engine, folders.get(engine), setting, workload, jobs)
                runs[engine].append(run.result())
        floor_s = processes["octavo"].submit(_floor, model, setting, jobs).result()

    octavo_s = _median_seconds(runs["octavo"])
    octavo_outputs = runs["octavo"][0].outputs
    measurements = []
    for engine, own_runs in runs.items():
        seconds = _median_seconds(own_runs)
        measurement = Measurement(
            workload=workload,
            engine=engine,
            seconds=seconds,
            ratio=seconds / octavo_s,
            floor_share=floor_s / seconds,
            num_agreeing=sum(map(_agree, own_runs[0].outputs, octavo_outputs)),
            num_jobs=len(jobs),
            peak_bytes=own_runs[-1].peak_bytes,
        )
        measurements.append(measurement)
    return measurements


def can_run(baseline: str, workload: str, setting: Setting) -> bool:
    return _CANNOT_RUN[baseline].isdisjoint({workload, setting.precision})


def fresh_process() -> ProcessPoolExecutor:
    """One that inherits no threads or memory from an earlier run."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def peak_resident_bytes(who: int = resource.RUSAGE_SELF) -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(who).ru_maxrss * unit


def _model_of(workload: str, setting: Setting) -> str:
    return setting.model or WORKLOADS[workload].model


def _median_seconds(runs: list[_Run]) -> float:
    return statistics.median(run.seconds for run in runs)


def _agree(a: Output, b: Output) -> bool:
    return len(a) == len(b) and np.allclose(a, b, rtol=0, atol=_LOGPROB_TOLERANCE)


# The rest runs in the engines' processes. Only they import torch.


def _convert(engines: list[str], model: str, setting: Setting) -> dict[str, Path]:
    """The model in the form of each peer that is a program of its own."""
    from octavo.bench.peers import llama_cpp, openvino

    converters = {"openvino": openvino.export, "llama.cpp": llama_cpp.convert}
    return {name: converters[name](model, setting) for name in engines if name in converters}


def _run(
    engine: str, folder: Path | None, setting: Setting, workload: str, jobs: list[Job]
) -> _Run:
    if folder is None:
        run = _engine(engine, _model_of(workload, setting), setting)
        run([warm_up_job(jobs)])
        return _Run(*run(jobs), peak_resident_bytes())

    from octavo.bench.peers import llama_cpp, openvino

    program = openvino if engine == "openvino" else llama_cpp
    timed: Timed = program.run(folder, setting, workload, jobs)
    return _Run(*timed, peak_resident_bytes(resource.RUSAGE_CHILDREN))


@cache
def _engine(engine: str, model: str, setting: Setting) -> Callable[[list[Job]], Timed]:
    from octavo.bench.engines import load

    return load(engine, model, setting)


def _floor(model: str, setting: Setting, jobs: list[Job]) -> float:
    from octavo.bench.floor import floor_seconds

    return floor_seconds(model, jobs, setting)
