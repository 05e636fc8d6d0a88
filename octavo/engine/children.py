"""Starts one of Octavo's modules as a child process."""

import os
import subprocess
import sys
from typing import Any


def start_module(
    module: str, argument: object, env: dict[str, str] | None = None, **options: Any
) -> subprocess.Popen[Any]:
    """The child gets this process's import path. -P keeps the current folder from shadowing it."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(argument)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | (env or {}),
        stdin=options.pop("stdin", subprocess.DEVNULL),
        **options,
    )
