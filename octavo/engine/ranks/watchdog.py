"""Notices a lost rank, without waiting for a collective to raise. On NCCL, none ever would."""

import math
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from queue import Empty, SimpleQueue
from typing import NoReturn

from octavo.engine.commands import RankInfo
from octavo.engine.errors import EngineError

_HEARTBEAT_PERIOD_S = 0.25
_SILENCE_S = 20.0
_SILENCE_WHILE_STARTING_S = 600.0  # loading a library or compiling can hold the interpreter lock


def send_heartbeats(send: Callable[[None], None]) -> NoReturn:
    """On a thread of a worker rank, so that a long step is no silence."""
    while True:
        send(None)
        time.sleep(_HEARTBEAT_PERIOD_S)


class Watchdog:
    """A thread of rank 0 that reads all that the worker ranks send.

    They are lost when one fails, ends or falls silent, or when a step makes no progress. It then
    calls `on_loss`, and ends.
    """

    def __init__(
        self,
        pipes: list[Connection],
        processes: list[subprocess.Popen[bytes]],
        progress: Callable[[], int],
        on_loss: Callable[[], None],
    ) -> None:
        self._pipes = pipes
        self._processes = processes
        self._progress = progress
        self._on_loss = on_loss
        self._answers: SimpleQueue[RankInfo | Exception] = SimpleQueue()
        self.cause: Exception | None = None
        self._thread = threading.Thread(target=self._watch, daemon=True)
        # It stands still while this process does, so Ctrl-Z or a suspended machine loses no rank.
        self._clock = 0.0
        self._silence_s = _SILENCE_WHILE_STARTING_S
        self._stall_s = math.inf
        self._is_stepping = False
        self._last_progress = 0.0

    def start(self) -> None:
        self._thread.start()

    def tighten(self, stall_timeout_s: float) -> None:
        """Once every rank has started."""
        self._silence_s = min(stall_timeout_s, _SILENCE_S)
        self._stall_s = stall_timeout_s

    @contextmanager
    def deadline(self) -> Iterator[None]:
        self._last_progress = self._clock
        self._is_stepping = True
        try:
            yield
        finally:
            self._is_stepping = False

    def next_answer(self, timeout: float | None) -> RankInfo | None:
        """None after the timeout. Raises the cause of a loss."""
        try:
            answer = self._answers.get(timeout=timeout)
        except Empty:
            return None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def check(self) -> None:
        if self.cause is not None:
            raise self.cause

    def join(self, timeout: float) -> None:
        # The garbage collector can close an engine on any thread.
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _watch(self) -> None:
        try:
            self._listen()
        except Exception as cause:
            self.cause = cause
            self._answers.put(cause)
            self._on_loss()

    def _listen(self) -> NoReturn:
        last_heard = dict.fromkeys(range(1, len(self._pipes) + 1), 0.0)
        progress = self._progress()
        before = time.monotonic()
        while True:
            readable = wait(self._pipes, _HEARTBEAT_PERIOD_S)
            now = time.monotonic()
            self._clock += min(now - before, 2 * _HEARTBEAT_PERIOD_S)
            before = now
            for rank, pipe in enumerate(self._pipes, 1):
                if pipe in readable:
                    self._read(rank, pipe)
                    last_heard[rank] = self._clock
            for rank, heard in last_heard.items():
                if self._clock - heard > self._silence_s:
                    raise group_failure(f"rank {rank} has been silent for {self._silence_s:g} s")
            if progress != self._progress():
                progress = self._progress()
                self._last_progress = self._clock
            if self._is_stepping and self._clock - self._last_progress > self._stall_s:
                reason = f"a step made no progress for {self._stall_s:g} s (stall_timeout_s)"
                raise group_failure(reason)

    def _read(self, rank: int, pipe: Connection) -> None:
        try:
            message = pipe.recv()
        except (EOFError, OSError):
            process = self._processes[rank - 1]
            with suppress(subprocess.TimeoutExpired):  # a driver can hold up a process that ends
                process.wait(1)
            raise EngineError(f"rank {rank} ended with status {process.returncode}") from None
        if isinstance(message, Exception):
            raise message
        if message is not None:
            self._answers.put(message)


def group_failure(reason: object) -> EngineError:
    return EngineError(f"the tensor-parallel group failed: {reason}")
