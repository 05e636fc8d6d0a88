#!/usr/bin/env python
"""Check Octavo's kernels, models, graphs and ranks on a GPU, time them, and write one report.

Needs no installation, no Ray, no pydantic and no download: models have random weights.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cpu", action="store_true", help="tiny sizes in Triton's interpreter, to test this script"
    )
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--only", default="", help="run the parts whose name contains this")
    parser.add_argument(
        "--tune", action="store_true", help="first time tile sizes, and write this GPU's table"
    )
    parser.add_argument("--minutes", type=float, default=45, help="stop after this long")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.json"))
    arguments = parser.parse_args()

    # These are read on import. The parts are forked from a server that must not have started CUDA.
    os.environ["TRITON_INTERPRET"] = "1" if arguments.cpu else "0"
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    if arguments.cpu:  # exp overflows to infinity, as on a GPU
        os.environ["PYTHONWARNINGS"] = "ignore::RuntimeWarning:triton.runtime.interpreter"
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    import torch

    from octavo.bench.gpu.session import run_session

    device = torch.device("cpu" if arguments.cpu else arguments.device)
    seconds = arguments.minutes * 60
    with tempfile.TemporaryDirectory() as folder:
        if arguments.cpu:  # the interpreter's table is of no use to anyone
            os.environ.setdefault("OCTAVO_TILES", folder)
        return run_session(device, arguments.only, arguments.tune, seconds, arguments.report)


if __name__ == "__main__":
    sys.exit(main())
