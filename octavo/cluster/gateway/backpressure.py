"""Lets a large reply wait for its reader, behind Serve's proxy.

Serve's `send` never waits. It queues messages, and later pickles all that have piled up in one
turn of the loop.
"""

import asyncio
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.replicas.serve import ray_internals

_MAX_QUEUED_BYTES = 2**20


class Backpressure:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        queued_bytes = 0

        async def waiting_send(message: Message) -> None:
            nonlocal queued_bytes
            queued_bytes += len(message.get("body", b""))
            if queued_bytes < _MAX_QUEUED_BYTES:
                await send(message)
                return
            tracked = _TrackedMessage(message)
            await send(tracked)
            await tracked.pickled.wait()
            queued_bytes = 0

        if ray_internals.is_behind_proxy(receive):
            await self._app(scope, receive, waiting_send)
        else:
            await self._app(scope, receive, send)  # this `send` waits by itself


class _TrackedMessage(dict[str, Any]):
    def __init__(self, message: Message) -> None:
        super().__init__(message)
        self.pickled = asyncio.Event()

    def __reduce__(self) -> tuple[Any, ...]:
        self.pickled.set()
        return dict, (dict(self),)
