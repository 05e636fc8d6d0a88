"""What is refused before a body is read: a missing key, and too many bytes."""

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.cluster.api_key import REFUSAL, is_authorized
from octavo.cluster.http.errors import error_response

_OPEN_PATHS = ("/health", "/metrics", "/docs", "/openapi.json")  # they hold nothing of any user


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, max_body_bytes: int) -> None:
        self._app = app
        self._api_key = api_key
        self._max_bytes = max_body_bytes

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
        else:
            await self._app(scope, counting_receive, send)

    def _refusal(self, scope: Scope) -> HTTPException | None:
        headers = dict(scope["headers"])
        key = (
            None if scope["path"].removeprefix(scope["root_path"]) in _OPEN_PATHS else self._api_key
        )
        if key and not is_authorized(key, headers.get(b"authorization", b"")):
            return HTTPException(401, REFUSAL, {"WWW-Authenticate": "Bearer"})
        return (
            self._too_large() if int(headers.get(b"content-length", 0)) > self._max_bytes else None
        )

    def _too_large(self) -> HTTPException:
        return HTTPException(
            413, f"the body has more than {self._max_bytes:,} bytes (max_body_bytes)"
        )
