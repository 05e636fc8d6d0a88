"""One deployment per model, on the head node. It holds the wanted state, and makes each change.

Replicas ask it, and are not told: a broadcast would miss those that are starting or draining.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from octavo.cluster.rl.members import Members
from octavo.cluster.rl.store import CheckpointStore, append
from octavo.cluster.rl.wanted import Checkpoint, Report, Wanted
from octavo.engine.commands import TAGS, Pause, Resume, Sleep, Status, Wake
from octavo.engine.errors import ConfigError, UnavailableError
from octavo.engine.versions import WeightVersion

P = ParamSpec("P")
T = TypeVar("T")

_POLLS_PER_LEASE = 4
_LONGEST_POLL_S = 1


def _uninterrupted(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Awaitable[T]]:
    """Serve cancels a call whose client has left, but half a change must never remain."""

    @wraps(method)
    async def shielded(*arguments: P.args, **options: P.kwargs) -> T:
        return await asyncio.shield(method(*arguments, **options))

    return shielded


class Coordinator:
    def __init__(self, store: CheckpointStore, lease_s: float) -> None:
        self._store = store
        self._poll_s = min(lease_s / _POLLS_PER_LEASE, _LONGEST_POLL_S)
        saved = store.load()
        self._members = Members(lease_s, has_predecessor=saved is not None)
        self._wanted = saved or Wanted()
        self._answered_version = self._wanted.version
        self._changed = asyncio.Event()
        self._turn = asyncio.Lock()  # one change at a time, whichever gateway asks
        self._in_use: set[str] = set()  # the folders of updates that are not over
        self._publish()  # a predecessor may have died in the middle of an update

    # For replicas.

    async def follow(self, replica: str, report: Report, known_revision: int) -> Wanted:
        """Renews the replica's lease. Returns at once if there is news, or else after a while."""
        self._members.note(replica, report)
        if known_revision == self._wanted.revision:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), self._poll_s)
        return self._wanted

    async def report(self, replica: str, report: Report) -> None:
        self._members.note(replica, report)

    async def leave(self, replica: str) -> None:
        self._members.remove(replica)

    async def read(self, checkpoint: Checkpoint, name: str, offset: int) -> bytes:
        return await asyncio.to_thread(self._store.read, checkpoint, name, offset)

    # For gateways.

    async def status(self) -> Status:
        """Its version is one that every replica has reached."""
        wanted = self._wanted
        pause = None if wanted.pause is None else wanted.pause.mode
        return Status(self._answered_version, wanted.has_weights, wanted.asleep, pause)

    @_uninterrupted
    async def change(self, command: Pause | Resume | Sleep | Wake) -> Status:
        async with self._turn:
            before = self._wanted
            refusal = _first_refusal(await self._agree(**_changes(before, command)))
            if refusal is not None and isinstance(command, Wake):  # the others sleep again
                await self._agree(asleep=before.asleep)
                raise ConfigError(refusal)
            await self._remove_if_replaced(before.checkpoint)
            return await self.status()

    @_uninterrupted
    async def update_from_disk(self, location: str, label: str) -> None:
        checkpoint = await asyncio.to_thread(self._store.copy, location)
        await self._update(checkpoint, label)

    async def begin_upload(self) -> Checkpoint:
        return await asyncio.to_thread(self._store.begin_upload)

    async def append(self, upload: Checkpoint, piece: bytes) -> None:
        await asyncio.to_thread(append, upload, piece)

    async def discard(self, upload: Checkpoint) -> None:
        await asyncio.to_thread(self._store.remove, upload)

    @_uninterrupted
    async def update_from_upload(self, upload: Checkpoint, label: str) -> None:
        await self._update(upload, label)

    async def _update(self, checkpoint: Checkpoint, label: str) -> None:
        self._in_use.add(checkpoint.folder)
        async with self._turn:
            before = self._wanted.checkpoint
            try:
                await self._check_everywhere(checkpoint)
                await self._commit(checkpoint, label)
            finally:
                self._in_use.remove(checkpoint.folder)
                await self._remove_if_replaced(before, checkpoint)

    async def _commit(self, checkpoint: Checkpoint, label: str) -> None:
        """A replica that fails now is replaced. If all do, the update may be what ends them."""
        before = self._wanted
        version = WeightVersion(label, serial=before.revision + 1)
        if await self._agree(version=version, checkpoint=checkpoint, has_weights=True):
            self._answered_version = version
            return
        await self._agree(
            version=before.version, checkpoint=before.checkpoint, has_weights=before.has_weights
        )
        raise UnavailableError("every replica was lost in the update, so it was taken back")

    async def _check_everywhere(self, checkpoint: Checkpoint) -> None:
        reports = await self._agree(candidate=checkpoint)
        refusal = _first_refusal(reports)
        if reports and refusal is None:
            return
        await self._agree()  # so that none still reads it
        if refusal is None:
            raise UnavailableError("no replica was left to check the update")
        raise ConfigError(refusal)

    async def _agree(self, **changes: Any) -> list[Report]:
        """Returns once every replica has followed."""
        self._publish(**changes)
        return await self._members.reports_on(self._wanted.revision)

    def _publish(self, candidate: Checkpoint | None = None, **changes: Any) -> None:
        """A candidate lasts for one revision."""
        revision = self._wanted.revision + 1
        wanted = replace(self._wanted, revision=revision, candidate=candidate, **changes)
        self._store.save(wanted)
        self._wanted = wanted
        self._changed.set()
        self._changed = asyncio.Event()

    async def _remove_if_replaced(self, *checkpoints: Checkpoint | None) -> None:
        current = self._wanted.checkpoint
        for checkpoint in checkpoints:
            if checkpoint is not None and checkpoint != current:
                await asyncio.to_thread(self._store.remove, checkpoint)
        in_use = self._in_use | ({current.folder} if current else set())
        await asyncio.to_thread(self._store.remove_abandoned, in_use)


def _first_refusal(reports: list[Report]) -> str | None:
    return next((report.refusal for report in reports if report.refusal is not None), None)


def _changes(wanted: Wanted, command: Pause | Resume | Sleep | Wake) -> dict[str, Any]:
    match command:
        case Pause():
            return {"pause": command}
        case Resume():
            return {"pause": None}
        case Sleep(level=1):
            return {"asleep": list(TAGS)}
        case Sleep():
            return {"asleep": list(TAGS), "has_weights": False, "checkpoint": None}
        case Wake(tags):
            return {"asleep": [tag for tag in wanted.asleep if tag not in tags]}
