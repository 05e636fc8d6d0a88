"""Starts an engine process, and turns its reports into one async stream per request."""

import asyncio
import os
import signal
import socket
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

from octavo.engine.adapters import AdapterCache
from octavo.engine.children import Owner, start_module
from octavo.engine.commands import Command, Reply, Status
from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError, EngineError, EngineLostError
from octavo.engine.models.description import describe
from octavo.engine.ranks.hosts import Hosts
from octavo.engine.request import Delta, Request
from octavo.engine.scheduling.scheduler import Stats
from octavo.replicas.process.channel import Channel
from octavo.replicas.process.heartbeat import Heartbeat
from octavo.replicas.process.messages import (
    Abort,
    Control,
    ControlReply,
    Failure,
    Start,
    StepReport,
)
from octavo.replicas.process.request_stream import RequestStream
from octavo.text.streams import TextStream
from octavo.text.tokenizer import Tokenizer


class EngineClient:
    def __init__(
        self, config: EngineConfig, tokenizer: Tokenizer | None, hosts: Hosts | None = None
    ) -> None:
        """Returns once the engine is ready."""
        self.tokenizer = tokenizer
        self._owner = Owner()
        self.stats = Stats()
        self.failure: str | None = None
        self._streams: dict[str, RequestStream] = {}
        self._replies: dict[str, Future[Reply]] = {}  # to the commands that are under way
        # Callers may reuse an id while reports about its last request are still on their way.
        self._ids = map(str, count())
        self._ending = threading.Lock()
        # The engine's cache, without the weights, so that they cross the socket only once.
        self.adapters = AdapterCache(config.max_lora_bytes)
        self._sending_adapter = threading.Lock()

        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        with theirs:
            self.process = start_module(
                "octavo.replicas.process.main",
                theirs.fileno(),
                pass_fds=[theirs.fileno()],
                process_group=0,  # with its ranks; and Ctrl-C is for this process to act on
            )
        messages = iter(self._channel)
        try:
            description = describe(config, tokenizer)
            self._send(Start(config, description, _json_for_grammars(tokenizer), hosts))
            self.heartbeat = self._await_ready(messages)
        except BaseException:
            self.close()
            raise
        self.limits = self.heartbeat.limits
        self._stall_timeout_s = config.stall_timeout_s
        ours.settimeout(config.stall_timeout_s)  # ends `messages`
        threading.Thread(target=self._receive, args=(messages,), daemon=True).start()

    @property
    def status(self) -> Status:
        """It shows the effect of every command that has returned."""
        return self.heartbeat.status

    def text_stream(self, request: Request) -> TextStream:
        """For a resumed request, this takes as long as its tokens so far took to decode."""
        return TextStream(request, self.tokenizer, self.abort)

    def submit(self, request: Request, text: TextStream | None = None) -> RequestStream:
        """The request's adapter needs its weights unless it is in `adapters`."""
        self._owner.check()
        self.limits.check(request)
        given_id = request.request_id
        request = replace(request, request_id=next(self._ids))
        text = text or self.text_stream(request)
        stream = RequestStream(request.request_id, given_id, text, self.abort, self._forget)
        self._streams[request.request_id] = stream
        # Checked after the stream is listed, so that a failure right now is not missed.
        if self.failure is not None:
            del self._streams[request.request_id]
            raise EngineLostError(self.failure, accepted=False)
        adapter = request.adapter
        if adapter is None:
            self._send(request)
            return stream
        with self._sending_adapter:  # both caches must see adapters in the same order
            if adapter in self.adapters:
                request.adapter = adapter.without_weights()
            self.adapters.use(adapter.without_weights())
            self._send(request)
        return stream

    def abort(self, request_id: str, index: int | None = None) -> None:
        self._send(Abort(request_id, index))

    async def control(self, command: Command) -> Reply:
        """Once sent, a command is carried out even if this is cancelled."""
        if not isinstance(command, Command):
            raise TypeError(f"{command!r} is not a command")
        self._owner.check()
        control_id = next(self._ids)
        reply: Future[Reply] = Future()
        reply.set_running_or_notify_cancel()
        self._replies[control_id] = reply
        try:
            # Checked after the reply is listed, so that a failure right now is not missed.
            if self.failure is not None:
                raise EngineLostError(self.failure, accepted=False)
            self._send(Control(control_id, command))
            return await asyncio.wrap_future(reply)
        finally:
            self._replies.pop(control_id, None)

    def close(self, reason: str = "the engine was closed") -> None:
        if not self._owner.is_this_process:
            return
        self.failure = self.failure or reason
        self._end_processes()
        self._channel.close()

    def _forget(self, request_id: str) -> None:
        self._streams.pop(request_id, None)

    def _send(self, message: Any) -> None:
        if not self._owner.is_this_process:  # a fork aborts the streams that it drops
            return
        with suppress(OSError):  # the receiving thread reports a dead engine to everyone
            self._channel.send(message)

    def _await_ready(self, messages: Iterator[Any]) -> Heartbeat:
        message = next(messages, None)
        if isinstance(message, Heartbeat):
            return message
        if message is None:
            raise EngineError(self._exit_message())
        if message.bad_config:
            raise ConfigError(message.message)
        raise EngineError(message.message)

    def _receive(self, messages: Iterator[Any]) -> None:
        for message in messages:
            match message:
                case StepReport():
                    self.stats = message.stats
                    self._dispatch(message.deltas)
                case Heartbeat():
                    self.stats = message.stats
                    streams = filter(None, map(self._streams.get, message.blocked))
                    self.heartbeat = replace(message, blocked=[each.given_id for each in streams])
                case ControlReply():
                    self._answer(message)
                case Failure():
                    self.failure = message.message
                    break
        if self._channel.timed_out:
            self.failure = f"the engine made no progress for {self._stall_timeout_s:g} s"
        self.failure = self.failure or self._exit_message()
        self._end_processes()
        for stream in list(self._streams.values()):
            with suppress(RuntimeError):  # its loop has closed
                stream.loop.call_soon_threadsafe(stream.fail, self.failure)
        for reply in list(self._replies.values()):
            reply.set_exception(EngineLostError(self.failure))

    def _answer(self, message: ControlReply) -> None:
        reply = self._replies.pop(message.control_id, None)
        if reply is None:  # its caller was cancelled
            return
        if message.refusal is None:
            reply.set_result(message.reply)
        else:
            reply.set_exception(ConfigError(message.refusal))

    def _dispatch(self, deltas: list[Delta]) -> None:
        """Wake each event loop once per step, however many streams it has."""
        by_loop = defaultdict(list)
        for delta in deltas:
            stream = self._streams.get(delta.request_id)
            if stream is not None:
                by_loop[stream.loop].append((stream, delta))
        for loop, deliveries in by_loop.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_deliver, deliveries)

    def _exit_message(self) -> str:
        self._end_processes()
        return f"the engine's process ended with status {self.process.returncode}"

    def _end_processes(self) -> None:
        with self._ending:
            if self.process.returncode is None:  # not waited for, so its id is not reused yet
                with suppress(ProcessLookupError):
                    os.killpg(self.process.pid, signal.SIGKILL)
                self.process.wait()


def _json_for_grammars(tokenizer: Tokenizer | None) -> str | None:
    if tokenizer is None or not tokenizer.spells_any_byte:
        return None
    return tokenizer.as_json()


def _deliver(deliveries: list[tuple[RequestStream, Delta]]) -> None:
    for stream, delta in deliveries:
        stream.push(delta)
