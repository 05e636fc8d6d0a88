"""Each rank's own part of a command."""

import os
from typing import assert_never

from octavo.engine.commands import Command, Ping, RankInfo, ResetCache
from octavo.engine.runtime.runner import Runner, running_on
from octavo.engine.runtime.transfer import fence


def execute_on_rank(runner: Runner, command: Command) -> RankInfo:
    # A worker rank launches steps and never reads them. Waiting for the whole device instead would
    # break a graph capture by an engine in another thread.
    with running_on(runner.device):
        wait_for_steps = fence(runner.device, runner.group)
    wait_for_steps()
    match command:
        case Ping() | ResetCache():
            pass  # the prefix cache's index is the scheduler's; stale KV is never read
        case _:
            assert_never(command)
    return RankInfo(runner.group.rank, os.getpid())
