"""The ranks after the first of a tensor-parallel group, each in a process of its own.

Rank 0 schedules, and sends each plan here. Every rank then runs the same step on its own shard.
Commands take the same pipe, so every rank sees them between the same two steps.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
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
from octavo.engine.runtime.startup import choose_devices, start_runner
from octavo.engine.step import StepPlan
from octavo.kernels.collectives import Group

_EXIT_WAIT_S = 1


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
        self.answers(timeout=None)  # or a rank that died early would be waited for
        self._group = Group.connect(rendezvous_file, 0, size, self._devices[0])
        for process in self._processes:
            threading.Thread(target=_watch, args=(process, self._group), daemon=True).start()
        return self._group

    def finish_starting(self) -> None:
        self.send_command(Ping())
        self.answers(timeout=None)
        self._group.set_timeout(self._config.stall_timeout_s)

    def send(self, plan: StepPlan) -> None:
        for pipe in self._pipes:
            pipe.send(plan)

    def send_command(self, command: Command) -> None:
        for pipe in self._pipes:
            with suppress(OSError):  # `answers` then names the rank that is gone
                pipe.send(command)

    def answers(self, timeout: float | None) -> list[RankInfo]:
        """Raises unless every worker rank answers."""
        answers = []
        for rank, pipe in enumerate(self._pipes, 1):
            if not pipe.poll(timeout):
                raise EngineError(f"rank {rank} has not answered for {timeout:g} s")
            answer = self._read(rank)
            if isinstance(answer, Exception):
                raise answer
            answers.append(answer)
        return answers

    def explain(self, error: Exception) -> Exception:
        """What rank 0 sees is often just a closed connection. A worker rank may know the cause."""
        for rank, pipe in enumerate(self._pipes, 1):
            if pipe.poll(_EXIT_WAIT_S / len(self._pipes)):
                answer = self._read(rank)
                if isinstance(answer, Exception):
                    return answer
        return EngineError(f"the tensor-parallel group failed: {error}")

    def close(self) -> None:
        if not self.owner.is_this_process:
            return
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.wait()
            pipe.close()
        self._group.abort()
        shutil.rmtree(self._folder, ignore_errors=True)
        torch.set_num_threads(self._original_threads)

    def _read(self, rank: int) -> RankInfo | Exception:
        try:
            answer: RankInfo | Exception = self._pipes[rank - 1].recv()
        except (EOFError, OSError):
            return EngineError(f"rank {rank} ended with status {self._processes[rank - 1].wait()}")
        return answer


def _watch(process: subprocess.Popen[bytes], group: Group) -> None:
    """gloo notices a dead peer by itself, but NCCL would wait for it."""
    process.wait()
    group.abort()


def _work(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for rank 0 to act on
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_receive, args=(pipe, inbox), daemon=True).start()
    config, description, rank, rendezvous_file = inbox.get()
    try:
        device = choose_devices(config)[rank]
        if device.type == "cuda":
            torch.cuda.set_device(device)
        pipe.send(RankInfo(rank, os.getpid()))
        group = Group.connect(rendezvous_file, rank, config.tensor_parallel_size, device)
        runner, _ = start_runner(config, description, group)
        while True:
            message = inbox.get()
            if isinstance(message, StepPlan):
                runner.launch(message)
            else:
                pipe.send(execute_on_rank(runner, message))
    except Exception as error:
        kind = ConfigError if isinstance(error, ConfigError) else EngineError
        with suppress(OSError):
            pipe.send(kind(f"rank {rank} failed: {error}"))
        os._exit(1)  # at once: the other ranks are waiting for this one


def _receive(pipe: Connection, inbox: SimpleQueue[Any]) -> NoReturn:
    try:
        while True:
            inbox.put(pipe.recv())
    finally:
        os._exit(0)  # rank 0 has gone, however that happened: never outlive it


if __name__ == "__main__":
    _work(Connection(int(sys.argv[1])))
