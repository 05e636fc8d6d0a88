"""A route that parses and validates its body itself. FastAPI would do both on the event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from octavo.calls.errors import BodyError
from octavo.protocols.http.origin import CallBody
from octavo.protocols.http.parsing import NOT_AN_OBJECT, parse, parse_in_child

# A body is parsed on the event loop, on a thread or in a child process, by its size.
_MAX_BYTES_ON_LOOP = 2**16
_MAX_BYTES_ON_THREAD = 2**20
# Threads that wait for a child have their own pool, so that they cannot exhaust the default one.
_LARGE_BODY_THREADS = ThreadPoolExecutor(2)


class BodyRoute(APIRoute):
    takes_msgpack = False

    def get_route_handler(self) -> Callable[[Request], Any]:
        handle: Callable[[Request], Awaitable[Response]] = super().get_route_handler()

        async def handle_validated(request: Request) -> Response:
            body = await self._read(request)
            if isinstance(body, CallBody):
                body.read_headers(request.headers)
            return await handle(_ValidatedRequest(request, body))

        return handle_validated

    async def _read(self, request: Request) -> BaseModel:
        kind = self._kind(request.headers.get("content-type", ""))
        chunks = [chunk async for chunk in request.stream()]
        size = sum(map(len, chunks))

        def read(parser: Callable[[bytes, str], Any]) -> BaseModel:
            content = parser(b"".join(chunks), kind)
            return self._validated(content)

        if size <= _MAX_BYTES_ON_LOOP:
            return read(parse)
        loop = asyncio.get_running_loop()
        if size <= _MAX_BYTES_ON_THREAD:
            return await loop.run_in_executor(None, read, parse)
        return await loop.run_in_executor(_LARGE_BODY_THREADS, read, parse_in_child)

    def _kind(self, content_type: str) -> str:
        media_type = content_type.partition(";")[0].strip().lower()
        if self.takes_msgpack and "msgpack" in media_type:
            return "msgpack"
        if media_type.startswith("application/") and media_type.endswith(("/json", "+json")):
            return "json"
        # Browsers send other types without a CORS preflight, so any web page could post them.
        raise BodyError(NOT_AN_OBJECT)

    def _validated(self, content: Any) -> BaseModel:
        assert self.body_field is not None
        schema: Any = self.body_field.field_info.annotation
        try:
            body: BaseModel = schema.model_validate(content)
        except ValidationError as error:
            raise RequestValidationError(error.errors(include_input=False)) from None
        return body


class MsgpackRoute(BodyRoute):
    takes_msgpack = True


class _ValidatedRequest(Request):
    """Looks like a JSON request to FastAPI, but its `json()` is the already validated model."""

    def __init__(self, request: Request, body: BaseModel) -> None:
        headers = [(b"content-type", b"application/json"), *request.scope["headers"]]
        super().__init__({**request.scope, "headers": headers}, request.receive)
        self._validated = body

    async def body(self) -> bytes:
        return b"{}"

    async def json(self) -> Any:
        return self._validated
