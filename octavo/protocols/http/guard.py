"""Middleware that refuses a call before parsing it: no API key, too large, or during a drain."""

from collections.abc import Collection
from contextlib import nullcontext
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.calls.errors import DrainingError
from octavo.protocols.api_key import REFUSAL, is_authorized
from octavo.protocols.drain import Drain
from octavo.protocols.http.errors import error_response, route_path

# These need no key: they show no user's data.
_OPEN_PATHS = ("/health", "/metrics", "/version", "/docs", "/openapi.json")


class BodyLimit(NamedTuple):
    max_bytes: int
    name: str  # for the error

    def refusal(self, scope: Scope) -> HTTPException | None:
        """By the length that the request states."""
        length = int(dict(scope["headers"]).get(b"content-length", 0))
        return self._too_large() if length > self.max_bytes else None

    def counting(self, receive: Receive) -> Receive:
        """Counts the body as it arrives, since a chunked one states no length."""
        num_bytes = 0

        async def limited_receive() -> Message:
            nonlocal num_bytes
            message = await receive()
            num_bytes += len(message.get("body", b""))
            if num_bytes > self.max_bytes:
                raise self._too_large()
            return message

        return limited_receive

    def _too_large(self) -> HTTPException:
        return HTTPException(413, f"the body has more than {self.max_bytes:,} bytes ({self.name})")


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        api_key: str | None,
        max_body_bytes: int,
        drain: Drain,
        with_own_limit: Collection[str] = (),
    ) -> None:
        """The paths in `with_own_limit` bound their bodies themselves."""
        self._with_own_limit = with_own_limit
        self._app = app
        self._api_key = api_key
        self._limit = BodyLimit(max_body_bytes, "max_body_bytes")
        self._drain = drain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        if refusal is not None:
            response = error_response(refusal, scope)
            await response(scope, receive, send)
            return
        is_call = scope.get("method") == "POST"
        if scope["type"] != "http" or route_path(scope) not in self._with_own_limit:
            receive = self._limit.counting(receive)
        with self._drain.call() if is_call else nullcontext():
            await self._app(scope, receive, send)

    def _refusal(self, scope: Scope) -> Exception | None:
        headers = dict(scope["headers"])
        path = route_path(scope)
        key = None if path in _OPEN_PATHS else self._api_key
        offered = [headers.get(b"authorization", b""), b"Bearer " + headers.get(b"x-api-key", b"")]
        if key and not any(is_authorized(key, header) for header in offered):
            return HTTPException(401, REFUSAL, {"WWW-Authenticate": "Bearer"})
        if self._drain.has_begun and scope["method"] == "POST":
            return DrainingError()
        if path not in self._with_own_limit:
            return self._limit.refusal(scope)
        return None
