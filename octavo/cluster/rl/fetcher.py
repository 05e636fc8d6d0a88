"""Brings the coordinator's copy of a checkpoint to a replica's node."""

import asyncio
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from octavo.cluster.rl.link import Link
from octavo.cluster.rl.store import PIECE_BYTES
from octavo.cluster.rl.wanted import Checkpoint
from octavo.engine.staged_weights import WeightFiles

_PIECE_TIMEOUT_S = 60


class Fetcher:
    """It keeps a download from its check to its update. On the head node, it needs none."""

    def __init__(self, link: Link, node_id: str, scratch: Path) -> None:
        self._link = link
        self._node_id = node_id
        self._scratch = scratch
        self._fetched: dict[str, TemporaryDirectory[str]] = {}  # by the coordinator's folder

    async def fetch(self, checkpoint: Checkpoint) -> WeightFiles:
        folder = checkpoint.folder
        if checkpoint.node_id != self._node_id:
            if folder not in self._fetched:
                self._fetched = {folder: await self._download(checkpoint)}
            folder = self._fetched[folder].name
        return WeightFiles([f"{folder}/{name}" for name in checkpoint.files])

    def clear(self) -> None:
        for copy in self._fetched.values():
            copy.cleanup()
        self._fetched = {}

    async def _download(self, checkpoint: Checkpoint) -> TemporaryDirectory[str]:
        self.clear()
        self._scratch.mkdir(parents=True, exist_ok=True)
        copy = TemporaryDirectory(dir=self._scratch)
        try:
            for name in checkpoint.files:
                await self._download_file(checkpoint, name, Path(copy.name, name))
        except BaseException:
            copy.cleanup()
            raise
        return copy

    async def _download_file(self, checkpoint: Checkpoint, name: str, target: Path) -> None:
        with await asyncio.to_thread(target.open, "wb") as file:
            for offset in count(0, PIECE_BYTES):
                place = (checkpoint, name, offset)
                piece = await self._link.call("read", *place, timeout_s=_PIECE_TIMEOUT_S)
                await asyncio.to_thread(file.write, piece)
                if len(piece) < PIECE_BYTES:
                    return
