"""The ranks after the first of a tensor-parallel group, each in a process of its own.

Rank 0 schedules, and sends each plan here. Every rank then runs the same step on its own shard.
Commands take the same pipe, so every rank sees them between the same two steps.
"""

import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any, NoReturn

import torch

from octavo.engine.children import Owner, start_module
from octavo.engine.commands import Command, Ping, RankInfo
from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError, EngineError
from octavo.engine.models.description import ModelDescription
from octavo.engine.ranks.commands import execute_on_rank
from octavo.engine.ranks.watchdog import Watchdog, group_failure, send_heartbeats
from octavo.engine.runtime.residency import Residency
from octavo.engine.runtime.startup import choose_devices, start_runner
from octavo.engine.step import StepPlan
from octavo.kernels.collectives import Group

logger = logging.getLogger("octavo")

_EXIT_WAIT_S = 1
_CLOSE_WAIT_S = 5


class WorkerRanks:
    """Rank 0's end. A worker rank answers its start and each command, or says why it failed."""

    def __init__(self, config: EngineConfig, description: ModelDescription) -> None:
        self.owner = Owner()
        self._config = config
        self._description = description
        self._devices = choose_devices(config)
        self._folder = tempfile.mkdtemp(prefix="octavo-ranks-")
        self._pipes: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._group = Group()
        self._watchdog = Watchdog(
            self._pipes, self._processes, lambda: self._group.num_collectives, self._end_ranks
        )
        self._original_threads = torch.get_num_threads()

    def start(self) -> Group:
        size = len(self._devices)
        rendezvous_file = os.path.join(self._folder, "store")
        threads = max(1, self._original_threads // size)
        torch.set_num_threads(threads)
        for rank in range(1, size):
            ours, theirs = Pipe()
            with theirs:
                env = {"OMP_NUM_THREADS": str(threads)}
                process = start_module(__name__, theirs.fileno(), env, pass_fds=[theirs.fileno()])
            self._pipes.append(ours)
            self._processes.append(process)
            ours.send((self._config, self._description, rank, rendezvous_file))
        self._watchdog.start()
        self.answers(timeout=None)  # or a rank that died early would be waited for
        self._group = self._connect_unless_lost(rendezvous_file)
        self._watchdog.check()  # until now, it had no group to abort
        return self._group

    def finish_starting(self) -> None:
        self.send_command(Ping())
        self.answers(timeout=None)
        timeout_s = self._config.stall_timeout_s
        self._watchdog.tighten(timeout_s)
        self._group.set_timeout(timeout_s + 60)  # the watchdog comes first, and knows the cause

    def deadline(self) -> AbstractContextManager[None]:
        """Inside, the ranks count as lost after `stall_timeout_s` without a further collective."""
        return self._watchdog.deadline()

    def send(self, plan: StepPlan) -> None:
        for pipe in self._pipes:
            pipe.send(plan)

    def send_command(self, command: Command) -> None:
        for pipe in self._pipes:
            with suppress(OSError):  # `answers` then names the rank that is gone
                pipe.send(command)

    def answers(self, timeout: float | None) -> list[RankInfo]:
        """Raises unless every worker rank answers."""
        answers: dict[int, RankInfo] = {}
        ranks = range(1, len(self._devices))
        for _ in ranks:
            answer = self._watchdog.next_answer(timeout)
            if answer is None:
                late = next(rank for rank in ranks if rank not in answers)
                raise EngineError(f"rank {late} has not answered for {timeout:g} s")
            answers[answer.rank] = answer
        return [answers[rank] for rank in ranks]

    def explain(self, error: Exception) -> Exception:
        """What rank 0 sees is often just a closed connection. The watchdog may know the cause."""
        self._watchdog.join(_EXIT_WAIT_S)
        return self._watchdog.cause or group_failure(error)

    def close(self) -> None:
        if not self.owner.is_this_process:
            return
        give_up = time.monotonic() + _CLOSE_WAIT_S
        self._end_ranks()
        self._watchdog.join(_EXIT_WAIT_S)
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            with suppress(subprocess.TimeoutExpired):
                process.wait(give_up - time.monotonic())
            pipe.close()
        if not self._group.wait_for_abort(give_up - time.monotonic()):
            logger.warning("warning: the ranks' communicator did not end, and keeps its memory")
        shutil.rmtree(self._folder, ignore_errors=True)
        torch.set_num_threads(self._original_threads)

    def _connect_unless_lost(self, rendezvous_file: str) -> Group:
        """On a thread that can be left behind, since nothing interrupts a rendezvous."""
        connected: Future[Group] = Future()

        def connect() -> None:
            try:
                connected.set_result(_connect(self._config, rendezvous_file, 0, self._devices[0]))
            except Exception as error:
                connected.set_exception(error)

        connecting = threading.Thread(target=connect, daemon=True)
        connecting.start()
        while connecting.is_alive():
            self._watchdog.check()
            connecting.join(0.1)
        return connected.result()

    def _end_ranks(self) -> None:
        """Frees rank 0 wherever it waits: on a full pipe, in gloo, or for a GPU."""
        for process in self._processes:
            process.kill()
        self._group.abort()


def _connect(config: EngineConfig, rendezvous_file: str, rank: int, device: torch.device) -> Group:
    size = config.tensor_parallel_size
    return Group.connect(rendezvous_file, rank, size, device, ordered=config.batch_invariant)


def _work(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for rank 0 to act on
    inbox: SimpleQueue[Any] = SimpleQueue()
    sending = threading.Lock()

    def send(message: object) -> None:
        with sending, suppress(OSError):  # if rank 0 has gone, `_receive` ends this process
            pipe.send(message)

    threading.Thread(target=_receive, args=(pipe, inbox), daemon=True).start()
    threading.Thread(target=send_heartbeats, args=(send,), daemon=True).start()
    config, description, rank, rendezvous_file = inbox.get()
    try:
        device = choose_devices(config)[rank]
        if device.type == "cuda":
            torch.cuda.set_device(device)
        send(RankInfo(rank, os.getpid()))
        group = _connect(config, rendezvous_file, rank, device)
        runner, limits = start_runner(config, description, group)
        residency = Residency(runner, config, limits.num_kv_blocks)
        while True:
            message = inbox.get()
            if isinstance(message, StepPlan):
                runner.launch(message)
            else:
                send(execute_on_rank(residency, message))
    except Exception as error:
        kind = ConfigError if isinstance(error, ConfigError) else EngineError
        send(kind(f"rank {rank} failed: {error}"))
        os._exit(1)  # at once: the other ranks are waiting for this one


def _receive(pipe: Connection, inbox: SimpleQueue[Any]) -> NoReturn:
    try:
        while True:
            inbox.put(pipe.recv())
    finally:
        os._exit(0)  # rank 0 has gone, however that happened: never outlive it


if __name__ == "__main__":
    _work(Connection(int(sys.argv[1])))
