"""Each rank's own part of a command."""

import os
from typing import assert_never

from octavo.engine.commands import (
    AbortAll,
    CheckWeights,
    Command,
    Pause,
    Ping,
    RankInfo,
    ResetCache,
    Resume,
    Sleep,
    UpdateWeights,
    Wake,
)
from octavo.engine.errors import ConfigError
from octavo.engine.runtime.residency import Residency
from octavo.engine.runtime.runner import Runner, running_on
from octavo.engine.runtime.transfer import fence


def execute_on_rank(residency: Residency, command: Command) -> RankInfo:
    runner = residency.runner
    refusal = None
    with running_on(runner.device):
        _wait_for_launches(runner)  # a worker rank launches steps and never reads them
        try:
            _carry_out(residency, command)
        except ConfigError as error:
            refusal = str(error)
    return RankInfo(runner.group.rank, os.getpid(), refusal=refusal)


def _carry_out(residency: Residency, command: Command) -> None:
    match command:
        case Ping() | ResetCache() | AbortAll() | Pause() | Resume():
            pass  # requests and the prefix cache's index are the scheduler's
        case CheckWeights(weights):
            residency.check(weights)
        case UpdateWeights(weights):
            residency.update(weights)
            _wait_for_launches(residency.runner)  # the caller may then change its tensors
        case Sleep(level):
            residency.sleep(level)
        case Wake(tags):
            residency.wake(tags)
        case _:
            assert_never(command)


def _wait_for_launches(runner: Runner) -> None:
    """Waiting for the whole device would break a graph capture by an engine in another thread."""
    wait = fence(runner.device, runner.group)
    wait()
