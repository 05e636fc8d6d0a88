"""A route that parses and validates its body itself. FastAPI would do both on the loop."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from octavo.calls.errors import BodyError
from octavo.protocols.http.parsing import NOT_AN_OBJECT, parse, parse_in_child

_LOOP_BYTES = 2**16  # up to this size a body is parsed on the loop, and up to the next on a thread
_THREAD_BYTES = 2**20
_LARGE_BODIES = ThreadPoolExecutor(2)  # or they would use up the threads of all others


class BodyRoute(APIRoute):
    takes_msgpack = False

    def get_route_handler(self) -> Callable[[Request], Any]:
        handle: Callable[[Request], Awaitable[Response]] = super().get_route_handler()

        async def handle_validated(request: Request) -> Response:
            return await handle(_ValidatedRequest(request, await self._read(request)))

        return handle_validated

    async def _read(self, request: Request) -> BaseModel:
        kind = self._kind(request.headers.get("content-type", ""))
        chunks = [chunk async for chunk in request.stream()]
        size = sum(map(len, chunks))

        def read() -> BaseModel:
            parser = parse if size <= _THREAD_BYTES else parse_in_child
            return self._validated(parser(b"".join(chunks), kind))

        if size <= _LOOP_BYTES:
            return read()
        threads = None if size <= _THREAD_BYTES else _LARGE_BODIES
        return await asyncio.get_running_loop().run_in_executor(threads, read)

    def _kind(self, content_type: str) -> str:
        media_type = content_type.partition(";")[0].strip().lower()
        if self.takes_msgpack and "msgpack" in media_type:
            return "msgpack"
        if media_type.startswith("application/") and media_type.endswith(("/json", "+json")):
            return "json"
        raise BodyError(NOT_AN_OBJECT)  # or any web page could post to a server on loopback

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
    """To FastAPI it is JSON, whose value is a model that it need not validate again."""

    def __init__(self, request: Request, body: BaseModel) -> None:
        headers = [(b"content-type", b"application/json"), *request.scope["headers"]]
        super().__init__({**request.scope, "headers": headers}, request.receive)
        self._validated = body

    async def body(self) -> bytes:
        return b"{}"

    async def json(self) -> Any:
        return self._validated
