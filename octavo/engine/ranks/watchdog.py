"""Notices a lost rank, without waiting for a collective to raise. On NCCL, none ever would."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait
from queue import Empty, SimpleQueue
from typing import NoReturn

from octavo.engine.commands import RankInfo
from octavo.engine.errors import ConfigError, EngineError
from octavo.engine.ranks.messages import RankFailure, StoreEntry
from octavo.engine.ranks.peers import Peer

HEARTBEAT_PERIOD_S = 0.25
_SILENCE_S = 20.0
_SILENCE_WHILE_STARTING_S = 600.0  # loading a library or compiling can hold the interpreter lock


class Watchdog:
    """A thread of rank 0 that reads all that the worker ranks send.

    They are lost when one fails, ends, falls silent or cannot be reached, or when a step makes no
    progress. It then calls `on_loss`, and ends.
    """

    def __init__(
        self,
        peers: list[Peer],
        progress: Callable[[], int],
        on_entry: Callable[[StoreEntry], None],
        on_loss: Callable[[], None],
    ) -> None:
        self._peers = peers
        self._progress = progress
        self._on_entry = on_entry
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
        last_heard = dict.fromkeys(self._peers, 0.0)
        descriptors = [peer.link.fileno() for peer in self._peers]
        progress = self._progress()
        before = time.monotonic()
        while True:
            readable = wait(descriptors, HEARTBEAT_PERIOD_S)
            now = time.monotonic()
            self._clock += min(now - before, 2 * HEARTBEAT_PERIOD_S)
            before = now
            for peer, descriptor in zip(self._peers, descriptors, strict=True):
                if descriptor in readable:
                    self._read(peer)
                    last_heard[peer] = self._clock
            for peer, heard in last_heard.items():
                if self._clock - heard > self._silence_s:
                    raise group_failure(f"{peer.name} has been silent for {self._silence_s:g} s")
            if progress != self._progress():
                progress = self._progress()
                self._last_progress = self._clock
            if self._is_stepping and self._clock - self._last_progress > self._stall_s:
                reason = f"a step made no progress for {self._stall_s:g} s (stall_timeout_s)"
                raise group_failure(reason)

    def _read(self, peer: Peer) -> None:
        try:
            message = peer.link.receive()
        except OSError:
            raise EngineError(peer.explain_lost_link()) from None
        match message:
            case RankInfo():
                self._answers.put(message)
            case StoreEntry():
                self._on_entry(message)
            case RankFailure(reason, bad_config):
                kind = ConfigError if bad_config else EngineError
                raise kind(f"{peer.name} failed: {reason}")


def group_failure(reason: object) -> EngineError:
    return EngineError(f"the tensor-parallel group failed: {reason}")
