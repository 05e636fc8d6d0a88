"""What an engine's process does once it has started: take messages, step, and report."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from octavo.engine.adapters import AdapterCache
from octavo.engine.commands import Ping
from octavo.engine.engine import Engine
from octavo.replicas.process.channel import Channel
from octavo.replicas.process.dispatcher import Dispatcher
from octavo.replicas.process.heartbeat import HEARTBEAT_PERIOD_S, Heartbeat
from octavo.replicas.process.messages import Control, ControlReply, Start, StepReport


class EngineLoop:
    def __init__(self, start: Start, channel: Channel, inbox: SimpleQueue[Any]) -> None:
        self._channel = channel
        self._inbox = inbox
        self._engine = Engine(start.config, start.description)
        adapters = AdapterCache(start.config.max_lora_bytes)
        self._dispatcher = Dispatcher(self._engine.scheduler, adapters, requeue=inbox.put)
        if start.tokenizer_json is not None:
            self._dispatcher.index_vocabulary(start.tokenizer_json, self._engine.limits)
        self._heartbeat_due = 0.0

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
                    self._control(message)
                else:
                    refusals += self._dispatcher.dispatch(message)
            deltas = engine.step()
            self._channel.send(StepReport(refusals + deltas, engine.scheduler.stats()))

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

    def _control(self, control: Control) -> None:
        self._engine.finish_steps()  # without heartbeats: a step that hangs is still a stall
        with self._heartbeats_from_a_thread():
            reply = self._engine.execute(control.command)
        self._send_heartbeat()  # so that whoever has the reply sees the command's effect
        self._channel.send(ControlReply(control.control_id, reply))

    @contextmanager
    def _heartbeats_from_a_thread(self) -> Iterator[None]:
        """Or a long command would look like a stall."""
        heartbeat = self._heartbeat()
        done = threading.Event()

        def repeat() -> None:
            while not done.wait(HEARTBEAT_PERIOD_S):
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
            stats=scheduler.stats(),
            queued_tokens=scheduler.queued_tokens(),
            bloom_filter=scheduler.bloom_filter(),
        )
