"""What is refused before a body is read: a missing key, too many bytes, and a call too late."""

from contextlib import nullcontext

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.calls.errors import DrainingError
from octavo.protocols.api_key import REFUSAL, is_authorized
from octavo.protocols.drain import Drain
from octavo.protocols.http.errors import error_response

# They hold nothing of any user.
_OPEN_PATHS = ("/health", "/metrics", "/version", "/docs", "/openapi.json")


class Guard:
    def __init__(
        self, app: ASGIApp, api_key: str | None, max_body_bytes: int, drain: Drain
    ) -> None:
        self._app = app
        self._api_key = api_key
        self._max_bytes = max_body_bytes
        self._drain = drain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        num_bytes = 0

        async def counting_receive() -> Message:  # a chunked body states no length
            nonlocal num_bytes
            message = await receive()
            if (num_bytes := num_bytes + len(message.get("body", b""))) > self._max_bytes:
                raise self._too_large()
            return message

        if scope["type"] == "http" and (refusal := self._refusal(scope)):
            await error_response(refusal)(scope, receive, send)
            return
        with self._drain.call() if scope.get("method") == "POST" else nullcontext():
            await self._app(scope, counting_receive, send)

    def _refusal(self, scope: Scope) -> Exception | None:
        headers = dict(scope["headers"])
        key = (
            None if scope["path"].removeprefix(scope["root_path"]) in _OPEN_PATHS else self._api_key
        )
        if key and not is_authorized(key, headers.get(b"authorization", b"")):
            return HTTPException(401, REFUSAL, {"WWW-Authenticate": "Bearer"})
        if self._drain.has_begun and scope["method"] == "POST":
            return DrainingError()
        if int(headers.get(b"content-length", 0)) > self._max_bytes:
            return self._too_large()
        return None

    def _too_large(self) -> HTTPException:
        return HTTPException(
            413, f"the body has more than {self._max_bytes:,} bytes (max_body_bytes)"
        )
