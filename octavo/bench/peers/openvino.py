"""OpenVINO GenAI as a baseline. It needs an older transformers, so it has its own environment."""

import json
import os
from pathlib import Path

from octavo.bench.peers.conversion import converted, run_peer
from octavo.bench.setting import Setting
from octavo.bench.timing import Timed
from octavo.bench.workloads import Job, warm_up_job

_PROGRAM = Path(__file__).with_name("openvino_program.py")
_PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}
_NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1"}


def export(model: str, setting: Setting) -> Path:
    """Without quantization, weights stay 16-bit in memory, as Octavo's do."""
    assert setting.openvino is not None
    exporter = setting.openvino / "bin" / "optimum-cli"
    weights = setting.quantization or "fp16"
    options = ["--task", "text-generation-with-past", "--weight-format", weights]

    def command(source: Path, target: Path) -> list[str | Path]:
        return [exporter, "export", "openvino", "--model", source, *options, target]

    return converted(model, f"openvino-{weights}", command, os.environ | _NO_TELEMETRY)


def run(folder: Path, setting: Setting, workload: str, jobs: list[Job]) -> Timed:
    """In a new process, since nothing else empties its prefix cache."""
    assert setting.openvino is not None
    task = {
        "folder": str(folder),
        "precision": _PRECISIONS[setting.dtype],
        "prefix_caching": workload in ("shared_prefix", "choices"),  # elsewhere it only costs time
        "warm_up": warm_up_job(jobs),
        "jobs": jobs,
    }
    command: list[str | Path] = [setting.openvino / "bin" / "python", "-I", _PROGRAM]
    printed = run_peer(command, json.dumps(task), os.environ | _NO_TELEMETRY)
    return Timed(**json.loads(printed.splitlines()[-1]))
