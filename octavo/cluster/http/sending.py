"""Runs a call's requests and sends the reply, whole or as a stream."""

from asyncio import to_thread
from collections.abc import AsyncIterator
from typing import Protocol

from fastapi.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from octavo.cluster.generation import Generation, Update
from octavo.cluster.http.choices import Json
from octavo.cluster.http.errors import describe_error
from octavo.cluster.http.formats import JSON, Format
from octavo.cluster.served_model import ServedModel
from octavo.engine.request import Request

_INLINE_POSITIONS = 64


class Renderer(Protocol):
    requests: list[Request]
    streams: bool

    def whole(self, update: Update) -> Json: ...

    def chunks(self, update: Update) -> list[Json]: ...

    def closing_chunks(self) -> list[Json]: ...

    def num_scored(self, update: Update) -> int:
        """The positions whose logprobs rendering this update would spell."""


async def send(reply: Renderer, model: ServedModel, form: Format = JSON) -> Response:
    generation = model.start(reply.requests)
    try:
        # Even a stream waits for its first tokens, so that an early error has a real status.
        update = await (anext(generation) if reply.streams else generation.whole())
    except BaseException:
        generation.cancel()
        raise
    headers = {"x-octavo-replica": ",".join(sorted(generation.replicas))}
    if not reply.streams:
        return Response(await _written(reply, update, form), 200, headers, form.media_type)
    events, headers["cache-control"] = _events(reply, update, generation, form), "no-cache"
    return _Stream(generation, events, 200, headers, form.stream_media_type)


async def _written(reply: Renderer, update: Update, form: Format) -> bytes:
    """Spelling many logprobs takes long enough to stall other streams, so it gets a thread."""

    def write() -> bytes:
        if reply.streams:
            return b"".join(map(form.event, reply.chunks(update)))
        return form.whole(reply.whole(update))

    return write() if reply.num_scored(update) < _INLINE_POSITIONS else await to_thread(write)


async def _events(
    reply: Renderer, first: Update, generation: Generation, form: Format
) -> AsyncIterator[bytes]:
    try:
        yield await _written(reply, first, form)
        async for update in generation:
            yield await _written(reply, update, form)
        closing = reply.closing_chunks()
    except Exception as error:  # the status has been sent, but the body must not just stop
        closing = [describe_error(error)[1]]
    yield b"".join(map(form.event, closing)) + form.end_of_stream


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
