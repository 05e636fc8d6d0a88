"""A gateway's way to change one model. It implements `TrainerControl`."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import suppress
from uuid import uuid4

from octavo.cluster.rl.link import Link
from octavo.cluster.rl.store import PIECE_BYTES
from octavo.cluster.rl.wanted import Wanted
from octavo.engine.commands import Controllable, Pause, ResetCache, Resume, Sleep, Status, Wake
from octavo.engine.errors import UnavailableError

_ANSWER_TIMEOUT_S = 60  # for calls that wait for no replica


class ClusterControl:
    def __init__(
        self, link: Link, pool: Controllable, wait_for_replica: Callable[[], Awaitable[object]]
    ) -> None:
        self._link = link
        self._pool = pool
        self._wait_for_replica = wait_for_replica  # only an engine can check an update

    async def status(self) -> Status:
        return _as_status(await self._link.call("wanted", timeout_s=_ANSWER_TIMEOUT_S))

    async def change(self, command: Pause | Resume | Sleep | Wake) -> Status:
        return _as_status(await self._link.call("change", command))

    async def reset_cache(self) -> None:
        await self._pool.control(ResetCache())  # a replica that starts later has nothing cached

    async def update_from_disk(self, location: str, label: str) -> None:
        await self._wait_for_replica()
        await self._link.call("update_from_disk", location, label)

    async def update_from_bytes(self, chunks: AsyncIterable[bytes], label: str) -> None:
        upload = uuid4().hex
        try:
            async for piece in _in_pieces(chunks):
                await self._link.call("append", upload, piece, timeout_s=_ANSWER_TIMEOUT_S)
            await self._wait_for_replica()
        except BaseException:  # a client that leaves cancels this
            await asyncio.shield(self._discard(upload))
            raise
        await self._link.call("update_from_upload", upload, label)

    async def _discard(self, upload: str) -> None:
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


def _as_status(wanted: Wanted) -> Status:
    pause = None if wanted.pause is None else wanted.pause.mode
    return Status(wanted.version, wanted.has_weights, wanted.asleep, pause)
