"""A gateway's way to change one model. It implements `TrainerControl`."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import suppress

from octavo.cluster.rl.link import Link
from octavo.cluster.rl.store import PIECE_BYTES, append
from octavo.cluster.rl.wanted import Checkpoint
from octavo.engine.commands import (
    AbortAll,
    Controllable,
    Pause,
    ResetCache,
    Resume,
    Sleep,
    Status,
    Wake,
)
from octavo.engine.errors import UnavailableError

_ANSWER_TIMEOUT_S = 60  # for calls that wait for no replica
_ABORT_PERIOD_S = 1


class ClusterControl:
    def __init__(
        self,
        link: Link,
        node_id: str,
        pool: Controllable,
        wait_for_replica: Callable[[], Awaitable[object]],
    ) -> None:
        self._link = link
        self._node_id = node_id
        self._pool = pool
        self._wait_for_replica = wait_for_replica  # only an engine can check an update

    async def status(self) -> Status:
        status: Status = await self._link.call("status", timeout_s=_ANSWER_TIMEOUT_S)
        return status

    async def change(self, command: Pause | Resume | Sleep | Wake) -> Status:
        changing: asyncio.Task[Status] = asyncio.create_task(self._link.call("change", command))
        aborts = isinstance(command, Pause) and command.mode == "abort"
        # The change before this one may be waiting for the very requests that are to end.
        while aborts and not changing.done():
            _, pending = await asyncio.wait([changing], timeout=_ABORT_PERIOD_S)
            if pending:
                with suppress(UnavailableError):
                    await self._pool.control(AbortAll())
        return await changing

    async def reset_cache(self) -> None:
        await self._pool.control(ResetCache())  # a replica that starts later has nothing cached

    async def update_from_disk(self, location: str, label: str) -> None:
        await self._wait_for_replica()
        await self._link.call("update_from_disk", location, label)

    async def update_from_bytes(self, chunks: AsyncIterable[bytes], label: str) -> None:
        upload = await self._link.call("begin_upload", timeout_s=_ANSWER_TIMEOUT_S)
        try:
            async for piece in _in_pieces(chunks):
                await self._append(upload, piece)
            await self._wait_for_replica()
        except BaseException:  # a client that leaves cancels this
            await asyncio.shield(self._discard(upload))
            raise
        await self._link.call("update_from_upload", upload, label)

    async def _append(self, upload: Checkpoint, piece: bytes) -> None:
        if upload.node_id == self._node_id:  # several times as fast as through Serve
            await asyncio.to_thread(append, upload, piece)
        else:
            await self._link.call("append", upload, piece, timeout_s=_ANSWER_TIMEOUT_S)

    async def _discard(self, upload: Checkpoint) -> None:
        with suppress(UnavailableError):  # then a later update removes it
            await self._link.call("discard", upload, timeout_s=_ANSWER_TIMEOUT_S)


async def _in_pieces(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """At least one. A call through Serve is too costly for each chunk of a body."""
    piece = bytearray()
    async for chunk in chunks:
        piece += chunk
        if len(piece) >= PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)
