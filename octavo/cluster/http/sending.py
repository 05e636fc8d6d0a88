"""Runs a call's requests and sends the reply, whole or as server-sent events."""

import json
from asyncio import to_thread
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from octavo.cluster.generation import Generation, Update
from octavo.cluster.http.choices import Json
from octavo.cluster.http.errors import describe_error
from octavo.cluster.http.replies import Reply
from octavo.cluster.served_model import ServedModel

_INLINE_POSITIONS = 64


async def send(reply: Reply, model: ServedModel) -> Response:
    generation = model.start(reply.requests)
    try:
        # Even a stream waits for its first tokens, so that an early error has a real status.
        update = await (anext(generation) if reply.streams else generation.whole())
    except BaseException:
        generation.cancel()
        raise
    headers = {"x-octavo-replica": ",".join(sorted(generation.replicas))}
    if reply.streams:
        return _EventStream(_events(reply, update, generation), generation, headers)
    return Response(await _written(reply, update), media_type="application/json", headers=headers)


async def _written(reply: Reply, update: Update) -> str:
    """Spelling many logprobs takes long enough to stall other streams, so it gets a thread."""

    def write() -> str:
        return _as_events(reply.chunks(update)) if reply.streams else _dump(reply.whole(update))

    return write() if reply.num_scored(update) < _INLINE_POSITIONS else await to_thread(write)


async def _events(reply: Reply, first: Update, generation: Generation) -> AsyncIterator[str]:
    try:
        yield await _written(reply, first)
        async for update in generation:
            yield await _written(reply, update)
        closing = reply.closing_chunks()
    except Exception as error:  # the status has been sent, but the body must not just stop
        closing = [describe_error(error)[1]]
    yield _as_events(closing) + "data: [DONE]\n\n"


class _EventStream(StreamingResponse):
    def __init__(
        self, events: AsyncIterator[str], generation: Generation, headers: dict[str, str]
    ) -> None:
        super().__init__(
            events, headers=headers | {"cache-control": "no-cache"}, media_type="text/event-stream"
        )
        self._generation = generation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Not in the generator, whose `finally` never runs if the client leaves before it starts.
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._generation.cancel()


def _as_events(chunks: list[Json]) -> str:
    return "".join(f"data: {_dump(chunk)}\n\n" for chunk in chunks)


def _dump(content: Any) -> str:
    # ASCII only: some clients also split lines at U+2028 and U+0085.
    return json.dumps(content, allow_nan=False, separators=(",", ":"))
