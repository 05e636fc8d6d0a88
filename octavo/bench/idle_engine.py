"""An engine that does no work, so that a server's other costs can be measured.

It schedules as usual, but a step only waits, as for a GPU, and gives arbitrary tokens.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any
from unittest.mock import patch

STEP_S = 0.025

_ENGINE_MODULE = "octavo.replicas.process.main"


@contextmanager
def idle_engines() -> Iterator[None]:
    """For the servers that are started meanwhile. Python runs `sitecustomize` in every process."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(f"import {__name__} as it\nit.install()\n")
        paths = filter(None, [folder, os.environ.get("PYTHONPATH")])
        with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)):
            yield


def install() -> None:
    if _ENGINE_MODULE not in sys.orig_argv:
        return
    from octavo.engine.runtime.runner import Runner
    from octavo.engine.step import StepPlan, StepResult
    from octavo.replicas.process import loop

    rng = Random(0)
    heartbeat = loop.Heartbeat

    def launch(runner: Runner, plan: StepPlan) -> Callable[[], StepResult]:
        time.sleep(STEP_S)
        token_ids = rng.choices(range(runner.vocab_size), k=plan.spans.samples.sum())
        return lambda: StepResult(token_ids, None, None)

    def as_from_a_gpu(**fields: Any) -> Any:
        """Or the replica would send fewer chunks, to spare its engine's cores."""
        return replace(heartbeat(**fields), on_cpu=False)

    patch.object(Runner, "launch", launch).start()
    patch.object(loop, "Heartbeat", as_from_a_gpu).start()
