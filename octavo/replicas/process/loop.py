"""What an engine's process does once it has started: take messages, step, and report."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from octavo.engine.adapters import AdapterCache
from octavo.engine.commands import (
    AbortAll,
    CheckWeights,
    Command,
    Pause,
    PauseMode,
    Ping,
    Reply,
    ResetCache,
    Sleep,
    UpdateWeights,
)
from octavo.engine.engine import Engine
from octavo.engine.errors import ConfigError
from octavo.engine.request import Delta
from octavo.engine.scheduling.scheduler import Stats
from octavo.replicas.process.channel import Channel
from octavo.replicas.process.dispatcher import Dispatcher
from octavo.replicas.process.heartbeat import HEARTBEAT_PERIOD_S, Heartbeat
from octavo.replicas.process.messages import Control, ControlReply, Start, StepReport

_NEVER_QUEUED = Ping | ResetCache | AbortAll | CheckWeights  # they leave the status as it is
_STALLS_PER_COMMAND = 5  # so many times `stall_timeout_s`, and a command counts as hung


class EngineLoop:
    def __init__(self, start: Start, channel: Channel, inbox: SimpleQueue[Any]) -> None:
        self._channel = channel
        self._inbox = inbox
        self._engine = Engine(start.config, start.description, start.hosts)
        adapters = AdapterCache(start.config.max_lora_bytes)
        self._dispatcher = Dispatcher(self._engine, adapters, requeue=inbox.put)
        if start.tokenizer_json is not None:
            self._dispatcher.index_vocabulary(start.tokenizer_json, self._engine.limits)
        self._heartbeat_due = 0.0
        self._longest_command_s = _STALLS_PER_COMMAND * start.config.stall_timeout_s
        self._queued_commands: deque[Control] = deque()  # the first waits for running requests

    def run(self) -> NoReturn:
        engine = self._engine
        while True:
            if time.monotonic() >= self._heartbeat_due:
                if not engine.has_work:
                    engine.execute(Ping())  # while idle, nothing else would notice a lost rank
                self._send_heartbeat()
            messages = self._take_messages()
            if not messages and not engine.has_work:
                continue
            refusals = []
            for message in messages:
                if isinstance(message, Control):
                    self._take_command(message)
                else:
                    refusals += self._dispatcher.dispatch(message)
            self._report(refusals + engine.step())
            if self._queued_commands:
                self._run_queued_commands()

    def _take_messages(self) -> list[Any]:
        """All that have arrived. An idle engine waits for one, but not past a heartbeat."""
        messages = []
        if not self._engine.has_work:
            try:
                messages.append(self._inbox.get(timeout=HEARTBEAT_PERIOD_S))
            except Empty:
                return []
        for _ in range(self._inbox.qsize()):
            messages.append(self._inbox.get())
        return messages

    def _report(self, deltas: list[Delta]) -> None:
        self._channel.send(StepReport(deltas, self._stats()))

    def _take_command(self, control: Control) -> None:
        if isinstance(control.command, _NEVER_QUEUED):
            self._control(control)
        else:
            self._queued_commands.append(control)
            self._run_queued_commands()

    def _run_queued_commands(self) -> None:
        engine = self._engine
        dispatcher = self._dispatcher
        while self._queued_commands:
            command = self._queued_commands[0].command
            if _pauses(command, "wait") and engine.status.pause != "wait":
                engine.execute(Pause("wait", clear_cache=False))  # it refuses requests from now on
            waits_for_requests = _drains(command) and engine.has_work
            dispatcher.is_draining = waits_for_requests or dispatcher.is_compiling
            if dispatcher.is_draining:
                if any(_pauses(each.command, "abort") for each in self._queued_commands):
                    engine.execute(AbortAll())  # or it would wait for those that it is to end
                return
            self._control(self._queued_commands.popleft())
            self._report(dispatcher.release_held())

    def _control(self, control: Control) -> None:
        self._engine.finish_steps()  # without heartbeats: a step that hangs is still a stall
        with self._heartbeats_from_a_thread():
            try:
                reply = ControlReply(control.control_id, self._engine.execute(control.command))
            except ConfigError as error:
                reply = ControlReply(control.control_id, Reply([]), refusal=str(error))
        self._send_heartbeat()  # so that whoever has the reply sees the command's effect
        self._channel.send(reply)

    @contextmanager
    def _heartbeats_from_a_thread(self) -> Iterator[None]:
        """Or a long command would look like a stall."""
        heartbeat = self._heartbeat()
        done = threading.Event()
        give_up = time.monotonic() + self._longest_command_s

        def repeat() -> None:
            while not done.wait(HEARTBEAT_PERIOD_S) and time.monotonic() < give_up:
                self._channel.send(heartbeat)

        thread = threading.Thread(target=repeat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _send_heartbeat(self) -> None:
        self._channel.send(self._heartbeat())
        self._heartbeat_due = time.monotonic() + HEARTBEAT_PERIOD_S

    def _heartbeat(self) -> Heartbeat:
        scheduler = self._engine.scheduler
        return Heartbeat(
            limits=self._engine.limits,
            on_cpu=self._engine.runner.device.type == "cpu",
            stats=self._stats(),
            queued_tokens=scheduler.queued_tokens(),
            bloom_filter=scheduler.bloom_filter(),
            status=self._engine.status,
            host_bloom_filter=scheduler.host_bloom_filter(),
            blocked=scheduler.blocked_requests(),
        )

    def _stats(self) -> Stats:
        stats = self._engine.scheduler.stats()
        num_held = self._dispatcher.num_held
        return replace(stats, num_waiting=stats.num_waiting + num_held) if num_held else stats


def _drains(command: Command) -> bool:
    """Whether the requests that came before it finish first."""
    return isinstance(command, UpdateWeights | Sleep) or _pauses(command, "wait")


def _pauses(command: Command, mode: PauseMode) -> bool:
    return isinstance(command, Pause) and command.mode == mode
