"""Octavo's modules as child processes."""

import os
import subprocess
import sys
from typing import Any

from octavo.engine.errors import EngineError


class Owner:
    """The process that started some children.

    A fork inherits their pipes and runs their finalizers, but must neither use nor end them.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_this_process(self) -> bool:
        return os.getpid() == self._pid

    def check(self) -> None:
        if not self.is_this_process:
            raise EngineError("this engine belongs to the parent process; start one after the fork")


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
