"""Runs a call's requests and sends the reply, whole or as a stream."""

from asyncio import to_thread
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Protocol

from fastapi.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from octavo.calls.async_loop import RunningCall
from octavo.calls.call import Update
from octavo.calls.model import Model
from octavo.calls.sizes import is_small
from octavo.engine.request import Request
from octavo.protocols.http.errors import describe_error
from octavo.protocols.http.formats import JSON, Format, Json

_BLOCK_BYTES = 2**20


class Renderer(Protocol):
    """A parsed call, which knows its requests and the shape of its reply."""

    requests: list[Request]
    prompt_output: Counter[str]  # bytes about the prompts, by the field that asks for them

    def whole(self, update: Update) -> Json: ...


class StreamRenderer(Renderer, Protocol):
    streams: bool  # whether the client asked for a stream

    @property
    def has_unsent_prompt_output(self) -> bool:
        """Whether any of `prompt_output` is still to be rendered."""

    def chunks(self, update: Update) -> Iterable[Json]: ...

    def closing_chunks(self) -> list[Json]: ...


def _error_event(error: Exception) -> Json:
    _, content = describe_error(error)
    return content


async def send(
    reply: StreamRenderer,
    model: Model,
    form: Format = JSON,
    error_event: Callable[[Exception], Json] = _error_event,
) -> Response:
    if reply.streams:
        running, first = await _begin(reply, model)
        return _Stream(reply, first, running, form, error_event)
    return await send_whole(reply, model, form)


async def send_whole(reply: Renderer, model: Model, form: Format = JSON) -> Response:
    with model.start(reply.requests, reply.prompt_output) as running:
        update = await running.whole()
    headers = _replica_header(running)
    if is_small(update.deltas, reply.prompt_output.total()):
        return Response(form.whole(reply.whole(update)), 200, headers, form.media_type)
    return await send_large(lambda: reply.whole(update), form, headers)


async def send_large(
    render: Callable[[], Json], form: Format = JSON, headers: dict[str, str] | None = None
) -> Response:
    """Rendered on a thread. Past its first block, it is sent as it is written."""

    def pieces() -> Iterator[bytes]:  # a generator, so that `render` runs on the thread too
        yield from form.pieces(render())

    rest = pieces()
    first = await to_thread(_next_block, rest)
    if len(first) < _BLOCK_BYTES:
        return Response(first, 200, headers, form.media_type)
    return StreamingResponse(_blocks(rest, first), 200, headers, form.media_type)


async def _begin(reply: StreamRenderer, model: Model) -> tuple[RunningCall, Update]:
    running = model.start(reply.requests, reply.prompt_output)
    try:
        # Wait for the first tokens, so that an early error has a real status.
        first = await anext(running)
    except BaseException:
        running.cancel()
        raise
    return running, first


class _Stream(Response):
    """It does not watch for its client to leave. The server does, and cancels it."""

    def __init__(
        self,
        reply: StreamRenderer,
        first: Update,
        running: RunningCall,
        form: Format,
        error_event: Callable[[Exception], Json],
    ) -> None:
        self.media_type = form.stream_media_type
        self.status_code = 200
        self.background = None
        self.init_headers(_replica_header(running) | {"cache-control": "no-cache"})
        self._reply = reply
        self._first = first
        self._running = running
        self._form = form
        self._error_event = error_event

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._running:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                await self._send_updates(send)
                closing = self._reply.closing_chunks()
            except Exception as error:  # the status has been sent, but the body must not just stop
                closing = [self._error_event(error)]
            last = b"".join(map(self._form.event, closing)) + self._form.end_of_stream
            await send(_body(last, more=False))

    async def _send_updates(self, send: Send) -> None:
        reply = self._reply
        update: Update | None = self._first
        del self._first  # it may be large
        while update is not None:
            prompt_bytes = reply.prompt_output.total() if reply.has_unsent_prompt_output else 0
            if is_small(update.deltas, prompt_bytes):
                await send(_body(b"".join(map(self._form.event, reply.chunks(update)))))
            else:
                async for block in _blocks(_event_pieces(reply, update, self._form)):
                    await send(_body(block))
            update = await anext(self._running, None)


def _body(content: bytes, more: bool = True) -> Message:
    return {"type": "http.response.body", "body": content, "more_body": more}


def _event_pieces(reply: StreamRenderer, update: Update, form: Format) -> Iterator[bytes]:
    for chunk in reply.chunks(update):
        yield form.event_start(chunk)
        yield from form.pieces(chunk)
        yield form.event_end


async def _blocks(pieces: Iterator[bytes], first: bytes = b"") -> AsyncIterator[bytes]:
    if first:
        yield first
    while block := await to_thread(_next_block, pieces):
        yield block


def _next_block(pieces: Iterator[bytes]) -> bytes:
    block = bytearray()
    for piece in pieces:
        block += piece
        if len(block) >= _BLOCK_BYTES:
            break
    return bytes(block)


def _replica_header(running: RunningCall) -> dict[str, str]:
    return {"x-octavo-replica": ",".join(sorted(running.replicas))}
