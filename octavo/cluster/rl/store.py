"""A coordinator's files: the wanted state, and its copies of checkpoints.

They are on disk, so that a coordinator that has crashed or was deployed again loses nothing. In
Ray's object store they would die with their owner.
"""

import fcntl
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from pydantic import TypeAdapter

from octavo.cluster.rl.wanted import Checkpoint, Wanted
from octavo.engine.errors import ConfigError, UnavailableError
from octavo.engine.loading.source import files_of_update

PIECE_BYTES = 2**22

_FORMAT = 1
_PUSHED_FILE = "pushed.safetensors"
_ABANDONED_AFTER_S = 600  # an upload whose gateway has died
_WANTED = TypeAdapter(Wanted)


class CheckpointStore:
    """Its methods block."""

    def __init__(self, folder: Path, node_id: str) -> None:
        """Waits until the coordinator before this one has gone."""
        self._folder = folder / f"format-{_FORMAT}"
        self._node_id = node_id
        self._state = self._folder / "wanted.json"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock = (folder / "lock").open("w")
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def load(self) -> Wanted | None:
        return _WANTED.validate_json(self._state.read_bytes()) if self._state.exists() else None

    def save(self, wanted: Wanted) -> None:
        draft = self._state.with_suffix(".draft")
        with _writing():
            self._folder.mkdir(exist_ok=True)
            draft.write_bytes(_WANTED.dump_json(wanted))
            draft.replace(self._state)

    def copy(self, location: str) -> Checkpoint:
        """Trainers delete or overwrite their folder as soon as they have the reply."""
        paths = files_of_update(location)
        folder = self._folder / uuid4().hex
        try:
            folder.mkdir(parents=True)
            before = list(map(_identity, paths))
            for path in paths:
                shutil.copyfile(path, folder / path.name)
            if list(map(_identity, paths)) != before:
                raise ConfigError(f"{location!r} was written to while it was being copied")
        except (OSError, ConfigError) as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise ConfigError(f"the checkpoint could not be copied: {error}") from None
        return Checkpoint(str(folder), self._node_id, [path.name for path in paths])

    def begin_upload(self) -> Checkpoint:
        """An empty one, for `append`."""
        folder = self._folder / uuid4().hex
        with _writing():
            folder.mkdir(parents=True)
        return Checkpoint(str(folder), self._node_id, [_PUSHED_FILE])

    def read(self, checkpoint: Checkpoint, name: str, offset: int) -> bytes:
        with Path(checkpoint.folder, name).open("rb") as file:
            file.seek(offset)
            return file.read(PIECE_BYTES)

    def remove(self, checkpoint: Checkpoint) -> None:
        shutil.rmtree(checkpoint.folder, ignore_errors=True)

    def remove_abandoned(self, in_use: Collection[str]) -> None:
        for folder in self._folder.glob("*/"):
            if str(folder) not in in_use and _age_s(folder) > _ABANDONED_AFTER_S:
                shutil.rmtree(folder, ignore_errors=True)

    def remove_all(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def append(upload: Checkpoint, piece: bytes) -> None:
    """From any process on its node."""
    with _writing(), Path(upload.folder, _PUSHED_FILE).open("ab") as file:
        file.write(piece)
        Path(upload.folder).touch()  # it is not abandoned


def _identity(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _age_s(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except FileNotFoundError:  # an upload was discarded just now
        return 0


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(f"the head node's disk cannot be written: {error}") from None
