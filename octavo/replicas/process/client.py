"""Starts an engine process, and turns its reports into one async stream per request."""

import asyncio
import os
import signal
import socket
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any, Self

from octavo.engine.adapters import AdapterCache
from octavo.engine.children import start_module
from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError, EngineError, EngineLostError
from octavo.engine.request import Delta, Request
from octavo.engine.scheduling.scheduler import Stats
from octavo.replicas.process.heartbeat import Heartbeat
from octavo.replicas.process.wire import Abort, Channel, Failure
from octavo.text.streams import TextStream, coalesce
from octavo.text.tokenizer import Tokenizer


class EngineClient:
    def __init__(self, config: EngineConfig, tokenizer: Tokenizer | None) -> None:
        """Returns once the engine is ready."""
        self.tokenizer = tokenizer
        self.stats = Stats()
        self.failure: str | None = None
        self._streams: dict[str, RequestStream] = {}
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
            self._send((config, tokenizer and tokenizer.spells_any_byte and tokenizer.as_json()))
            self.heartbeat = self._await_ready(messages)
        except BaseException:
            self.close()
            raise
        self.limits = self.heartbeat.limits
        self._stall_timeout_s = config.stall_timeout_s
        ours.settimeout(config.stall_timeout_s)  # ends `messages`
        threading.Thread(target=self._receive, args=(messages,), daemon=True).start()

    def text_stream(self, request: Request) -> TextStream:
        """For a resumed request, this takes as long as its tokens so far took to decode."""
        return TextStream(request, self.tokenizer, self.abort)

    def submit(self, request: Request, text: TextStream | None = None) -> "RequestStream":
        """The request's adapter needs its weights unless it is in `adapters`."""
        self.limits.check(request)
        request = replace(request, request_id=next(self._ids))
        stream = RequestStream(request.request_id, text or self.text_stream(request), self)
        self._streams[request.request_id] = stream
        # Checked after the stream is listed, so that a failure right now is not missed.
        if self.failure is not None:
            del self._streams[request.request_id]
            raise EngineLostError(self.failure, accepted=False)
        if (adapter := request.adapter) is None:
            self._send(request)
            return stream
        with self._sending_adapter:  # both caches must see adapters in the same order
            is_known, bare = adapter in self.adapters, adapter.without_weights()
            self.adapters.use(bare)
            self._send(replace(request, adapter=bare if is_known else adapter))
        return stream

    def abort(self, request_id: str, index: int | None = None) -> None:
        self._send(Abort(request_id, index))

    def forget(self, request_id: str) -> None:
        self._streams.pop(request_id, None)

    def close(self) -> None:
        self.failure = self.failure or "the engine was closed"
        self._end_processes()
        self._channel.close()

    def _send(self, message: Any) -> None:
        with suppress(OSError):  # the receiving thread reports a dead engine to everyone
            self._channel.send(message)

    def _await_ready(self, messages: Iterator[Any]) -> Heartbeat:
        message = next(messages, None)
        if isinstance(message, Heartbeat):
            return message
        if message is None:
            raise EngineError(self._exit_message())
        raise (ConfigError if message.bad_config else EngineError)(message.message)

    def _receive(self, messages: Iterator[Any]) -> None:
        for message in messages:
            if isinstance(message, Failure):
                self.failure = message.message
                break
            self.stats = message.stats
            if isinstance(message, Heartbeat):
                self.heartbeat = message
            else:
                self._dispatch(message.deltas)
        if self._channel.timed_out:
            self.failure = f"the engine made no progress for {self._stall_timeout_s:g} s"
        self.failure = self.failure or self._exit_message()
        self._end_processes()
        for stream in list(self._streams.values()):
            with suppress(RuntimeError):  # its loop has closed
                stream.loop.call_soon_threadsafe(stream.fail, self.failure)

    def _dispatch(self, deltas: list[Delta]) -> None:
        """Wake each event loop once per step, however many streams it has."""
        by_loop = defaultdict(list)
        for delta in deltas:
            if stream := self._streams.get(delta.request_id):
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


class RequestStream:
    """Yields whatever has piled up since the last read. Leaving its `with` aborts the rest."""

    def __init__(self, request_id: str, text: TextStream, client: EngineClient) -> None:
        self.loop = asyncio.get_running_loop()
        self._request_id = request_id
        self._text = text
        self._client = client
        self._unread: list[Delta] = []
        self._arrived, self._ended = asyncio.Event(), asyncio.Event()
        self._failure: str | None = None

    @property
    def exhausted(self) -> bool:
        return not self._unread and not self._text.unfinished

    def fail(self, reason: str) -> None:
        self._failure = reason
        self._arrived.set()

    def push(self, delta: Delta) -> None:
        if self._text.push(delta):
            self._unread.append(delta)
            self._arrived.set()
            if not self._text.unfinished:
                self._ended.set()

    async def gather(self, seconds: float) -> None:
        """Let tokens pile up, but not past the last one."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._ended.wait()

    def abort(self) -> None:
        if self._text.unfinished:
            self._client.abort(self._request_id)
        for index in sorted(self._text.unfinished):
            self.push(Delta(self._request_id, index, finish_reason="abort"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()
        self._client.forget(self._request_id)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        if self.exhausted:
            raise StopAsyncIteration
        if self._failure is None:
            await self._arrived.wait()
            self._arrived.clear()
        if not self._unread:
            raise EngineLostError(str(self._failure))
        deltas, self._unread = coalesce(self._unread), []
        return deltas


def _deliver(deliveries: list[tuple[RequestStream, Delta]]) -> None:
    for stream, delta in deliveries:
        stream.push(delta)
