"""Serves HTTP inside a gateway, and does for each call what Serve's proxy would."""

import asyncio
from uuid import uuid4

import uvicorn
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.cluster.local.listener import Listener
from octavo.engine.errors import ConfigError

_KEEP_ALIVE_S = 90  # longer than that of clients and load balancers, so that they close first
_REQUEST_ID = b"x-request-id"


class HttpServer:
    def __init__(self, app: ASGIApp, listener: Listener, app_name: str) -> None:
        config = uvicorn.Config(
            _LikeProxy(app, app_name),
            ssl_certfile=listener.ssl_certfile,
            ssl_keyfile=listener.ssl_keyfile,
            timeout_keep_alive=_KEEP_ALIVE_S,
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            log_config=None,
        )
        config.load()  # here, where a bad certificate stops the gateway's start
        try:
            listener.socket.listen()  # and so does a port that another server has taken meanwhile
        except OSError as error:
            host, port, *_ = listener.socket.getsockname()
            raise ConfigError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        self._server = uvicorn.Server(config)
        self.task = asyncio.create_task(self._server.serve([listener.socket]))

    def stop_listening(self) -> None:
        """`task` ends once the running calls have."""
        self._server.should_exit = True


class _LikeProxy:
    def __init__(self, app: ASGIApp, app_name: str) -> None:
        self._app = app
        self._own_routes = {
            "/-/healthz": lambda: PlainTextResponse("success"),
            "/-/routes": lambda: JSONResponse({"/": app_name}),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        own_route = self._own_routes.get(scope["path"])
        app = self._app if own_route is None else own_route()
        await _Exchange(scope, receive, send).run(app)


class _Exchange:
    """One call. Its reply has a request id, and it is cancelled if its client leaves."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._task = asyncio.current_task()
        self._watcher: asyncio.Task[Message] | None = None
        self._is_over = False

    async def run(self, app: ASGIApp) -> None:
        try:
            await app(self._scope, self._receive_and_watch, self._send_with_id)
        except asyncio.CancelledError:
            if not self._is_over:
                raise
        finally:
            self._is_over = True
            if self._watcher is not None:
                self._watcher.cancel()

    async def _receive_and_watch(self) -> Message:
        message = await self._receive()
        if self._is_over:  # uvicorn also reports a disconnect after the reply's end
            return message
        if message["type"] == "http.disconnect":
            assert self._task is not None
            self._is_over = True
            self._task.cancel()
            await asyncio.sleep(0)  # for the task that is cancelled, if this is the one
        elif not message.get("more_body"):
            self._watcher = asyncio.create_task(self._receive_and_watch())
        return message

    async def _send_with_id(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            request_id = dict(self._scope["headers"]).get(_REQUEST_ID) or str(uuid4()).encode()
            message["headers"] = [*message["headers"], (_REQUEST_ID, request_id)]
        elif not message.get("more_body"):
            self._is_over = True
        await self._send(message)
