"""Keeps one replica's engine in the state that the coordinator wants."""

import asyncio
import logging
import time
from contextlib import suppress
from pathlib import Path

from octavo.cluster.rl.fetcher import Fetcher
from octavo.cluster.rl.link import Link
from octavo.cluster.rl.wanted import Report, Wanted
from octavo.engine.commands import CheckWeights, Pause, Resume, Sleep, UpdateWeights, Wake
from octavo.engine.errors import ConfigError, EngineError, EngineLostError, UnavailableError
from octavo.replicas.process.client import EngineClient

logger = logging.getLogger("ray.serve")

_RETRY_PAUSE_S = 0.25


class Reconciler:
    def __init__(
        self, client: EngineClient, link: Link, name: str, lease_s: float, fetcher: Fetcher
    ) -> None:
        self._client = client
        self._link = link
        self._name = name
        self._lease_s = lease_s
        self._fetcher = fetcher
        self._wanted = Wanted(revision=Report().revision)
        self._report = Report()
        self._pause: Pause | None = None  # as last carried out
        self._lease_end = 0.0
        self._required_revision = 0  # the coordinator may not have waited for us, up to this one
        self._news = asyncio.Event()
        self._has_followed = asyncio.Event()
        self._tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._follow())]

    async def wait_until_current(self) -> None:
        """Every later change waits for this replica."""
        await self._has_followed.wait()
        if self._client.failure is not None:
            raise EngineError(self._client.failure)

    def check_may_serve(self, weight_serial: int | None) -> None:
        """Without a lease, an update may have been answered that this replica does not have."""
        has_lease = time.monotonic() < self._lease_end
        required_revision = max(self._required_revision, weight_serial or 0)
        if not has_lease or self._report.revision < required_revision:
            raise EngineLostError("this replica may not have the current weights", accepted=False)

    async def stop(self) -> None:
        for task in self._tasks:
            if task is not asyncio.current_task():
                task.cancel()
        self._lease_end = 0.0
        self._has_followed.set()
        self._fetcher.clear()
        with suppress(UnavailableError):  # then the lease runs out
            await self._link.call("leave", self._name, timeout_s=1)

    async def _listen(self) -> None:
        """Beside `_follow`, since finishing the running requests can outlast a lease."""
        while self._client.failure is None:
            asked_at = time.monotonic()  # the coordinator's lease begins later, and so ends later
            question = (self._name, self._report, self._wanted.revision)
            try:
                self._wanted = await self._link.call("follow", *question, timeout_s=self._lease_s)
            except UnavailableError:
                await asyncio.sleep(_RETRY_PAUSE_S)
                continue
            if time.monotonic() >= self._lease_end:
                self._required_revision = self._wanted.revision
            self._lease_end = asked_at + self._lease_s
            self._news.set()
        await self.stop()

    async def _follow(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            wanted = self._wanted
            if wanted.revision == self._report.revision:
                continue
            try:
                self._report = Report(wanted.revision, await self._carry_out(wanted))
            except Exception as error:
                logger.exception("This replica cannot follow the others, and will be replaced.")
                self._client.close(f"the replica could not follow the others: {error}")
                await self.stop()
                return
            self._has_followed.set()
            with suppress(UnavailableError):  # `_listen` reports it too, but later
                await self._link.call("report", self._name, self._report, timeout_s=self._lease_s)

    async def _carry_out(self, wanted: Wanted) -> str | None:
        """Returns a refusal that the coordinator can still act on. Any other is raised."""
        client = self._client
        if wanted.pause and wanted.pause != self._pause:  # first: it decides what an update awaits
            await client.control(wanted.pause)
        await self._match_weights(wanted)
        if set(wanted.asleep) - set(client.status.asleep):
            await client.control(Sleep(1))
        refusal = await self._try_to_wake(wanted) or await self._try_candidate(wanted)
        if wanted.pause is None and self._pause is not None:
            await client.control(Resume())
        self._pause = wanted.pause
        return refusal

    async def _match_weights(self, wanted: Wanted) -> None:
        status = self._client.status
        if not wanted.has_weights:
            if status.has_weights:
                await self._client.control(Sleep(2))
        elif status.version != wanted.version:
            if wanted.checkpoint is None:
                raise EngineError("only a new replica can go back to the first weights")
            files = await self._fetcher.fetch(wanted.checkpoint)
            await self._client.control(UpdateWeights(files, wanted.version))

    async def _try_to_wake(self, wanted: Wanted) -> str | None:
        tags = [tag for tag in self._client.status.asleep if tag not in wanted.asleep]
        try:
            if tags:
                await self._client.control(Wake(tags))
        except ConfigError as error:
            if wanted.revision <= self._required_revision:  # nobody would read the refusal
                raise
            return str(error)
        return None

    async def _try_candidate(self, wanted: Wanted) -> str | None:
        if wanted.candidate is None:
            self._fetcher.clear()
            return None
        try:
            files = await self._fetcher.fetch(wanted.candidate)
        except (OSError, UnavailableError) as error:
            return f"a replica could not fetch the update: {error}"
        try:
            await self._client.control(CheckWeights(files))
        except ConfigError as error:  # its user does not know the copy's folder
            return str(error).replace(f"{Path(files.paths[0]).parent}/", "")
        return None
