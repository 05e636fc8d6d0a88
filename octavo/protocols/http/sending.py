"""Runs a call's requests and sends the reply, whole or as a stream."""

from asyncio import to_thread
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Protocol

from fastapi.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from octavo.calls.generation import Generation, Update
from octavo.calls.model import Model
from octavo.calls.sizes import is_small
from octavo.engine.request import Request
from octavo.protocols.http.errors import describe_error
from octavo.protocols.http.formats import JSON, Format
from octavo.protocols.openai.choices import Json

_BLOCK_BYTES = 2**20


class Renderer(Protocol):
    requests: list[Request]
    streams: bool
    prompt_output: Counter[str]  # bytes about the prompts, by the field that asks for them

    @property
    def owes_prompts(self) -> bool:
        """Whether any of `prompt_output` is still to be rendered."""

    def whole(self, update: Update) -> Json: ...

    def chunks(self, update: Update) -> Iterable[Json]: ...

    def closing_chunks(self) -> list[Json]: ...


async def send(reply: Renderer, model: Model, form: Format = JSON) -> Response:
    generation = model.start(reply.requests, reply.prompt_output)
    try:
        # Even a stream waits for its first tokens, so that an early error has a real status.
        update = await (anext(generation) if reply.streams else generation.whole())
    except BaseException:
        generation.cancel()
        raise
    headers = {"x-octavo-replica": ",".join(sorted(generation.replicas))}
    if reply.streams:
        headers["cache-control"] = "no-cache"
        events = _events(reply, update, generation, form)
        return _Stream(generation, events, 200, headers, form.stream_media_type)
    if _is_small(reply, update):
        return Response(form.whole(reply.whole(update)), 200, headers, form.media_type)
    return await send_large(lambda: reply.whole(update), form, headers)


async def send_large(
    render: Callable[[], Json], form: Format = JSON, headers: dict[str, str] | None = None
) -> Response:
    """Rendered on a thread. Past its first block, it is sent as it is written."""

    def pieces() -> Iterator[bytes]:
        yield from form.pieces(render())

    rest = pieces()
    first = await to_thread(_next_block, rest)
    if len(first) < _BLOCK_BYTES:
        return Response(first, 200, headers, form.media_type)
    return StreamingResponse(_blocks(rest, first), 200, headers, form.media_type)


def _is_small(reply: Renderer, update: Update) -> bool:
    owed = reply.prompt_output.total() if reply.owes_prompts else 0
    return is_small([delta for _, delta in update], owed)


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


async def _events(
    reply: Renderer, first: Update, generation: Generation, form: Format
) -> AsyncIterator[bytes]:
    update = first
    try:
        while update:
            if _is_small(reply, update):
                yield b"".join(map(form.event, reply.chunks(update)))
            else:
                async for block in _blocks(_event_pieces(reply, update, form)):
                    yield block
            update = await anext(generation, [])
        closing = reply.closing_chunks()
    except Exception as error:  # the status has been sent, but the body must not just stop
        closing = [describe_error(error)[1]]
    yield b"".join(map(form.event, closing)) + form.end_of_stream


def _event_pieces(reply: Renderer, update: Update, form: Format) -> Iterator[bytes]:
    for chunk in reply.chunks(update):
        yield form.event_start
        yield from form.pieces(chunk)
        yield form.event_end


class _Stream(StreamingResponse):
    def __init__(
        self,
        generation: Generation,
        events: AsyncIterator[bytes],
        status: int,
        headers: dict[str, str],
        media_type: str,
    ) -> None:
        super().__init__(events, status, headers, media_type)
        self._generation = generation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Not in the generator, whose `finally` never runs if the client leaves before it starts.
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._generation.cancel()
