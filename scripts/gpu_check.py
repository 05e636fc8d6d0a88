#!/usr/bin/env python
"""Check Octavo's kernels, models and graphs on a GPU, then time them. Carries on past failures.

Needs no installation, no Ray, no pydantic and no download: models have random weights.
"""

import argparse
import os
import sys
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cpu", action="store_true", help="tiny sizes in Triton's interpreter, to test this script"
    )
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--only", default="", help="run the checks whose name contains this")
    parser.add_argument("--minutes", type=float, default=7.5, help="stop after this long")
    arguments = parser.parse_args()

    os.environ["TRITON_INTERPRET"] = "1" if arguments.cpu else "0"  # read on import
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from octavo.bench.gpu.session import run_session

    device = "cpu" if arguments.cpu else arguments.device
    return run_session(device, arguments.only, arguments.minutes * 60)


if __name__ == "__main__":
    sys.exit(main())
