"""What a job has saved so far. Only the driver writes it, and every write is atomic.

job.json        {"version", "identity", "finished"}; the last is null, or the final counts
results/*.arrow Arrow IPC streams of (number, result, failed); rows are numbered from 1
"""

import fcntl
import json
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from octavo.batch.identity import Identity
from octavo.engine.errors import ConfigError
from octavo.records.files import File, explaining

VERSION = 1

_COMPRESSED = pa.ipc.IpcWriteOptions(compression="zstd")


class Checkpoint:
    def __init__(self, folder: File) -> None:
        self.folder = folder
        self._manifest = folder / "job.json"
        self._results = folder / "results"

    def manifest(self) -> dict[str, Any] | None:
        if not self._manifest.is_file():
            return None
        try:
            manifest: dict[str, Any] = json.loads(self._manifest.read_bytes())
            version = manifest["version"]
        except (ValueError, KeyError, TypeError):
            raise ConfigError(f"{self._manifest} is damaged; --overwrite starts again") from None
        if version != VERSION:
            raise ConfigError(f"{self._manifest} has version {version}; it needs a newer Octavo")
        return manifest

    def start(self, identity: Identity) -> None:
        self._manifest.delete()  # first, so that no result is ever taken for another job's
        self._results.delete()
        self._write_manifest(identity, finished=None)

    def save(self, results: pa.Table) -> None:
        self._results.make_folder()
        file = self._results / f"{uuid.uuid4().hex}.arrow"
        with (
            file.writing(staging_folder=self._results) as stream,
            pa.ipc.new_stream(stream, results.schema, options=_COMPRESSED) as writer,
        ):
            writer.write_table(results)

    def saved(self) -> Iterator[pa.Table]:
        for file in self._results.files():
            if file.suffix == ".arrow":
                content = file.read_bytes()
                try:
                    yield pa.ipc.open_stream(content).read_all()
                except (OSError, pa.ArrowException):
                    continue  # damaged, so its rows run again

    def finish(self, identity: Identity, counts: dict[str, Any]) -> None:
        self._write_manifest(identity, finished=counts)
        self._results.delete()

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty local folder. On a local filesystem, holding it keeps other runs out."""
        self.folder.make_folder()
        if not self.folder.is_local:
            with tempfile.TemporaryDirectory(prefix="octavo-batch-") as name:
                yield Path(name)
            return
        scratch = self.folder / "scratch"  # here, the next run clears what a killed one left
        lock_file = self.folder / "lock"
        with explaining("write", self.folder), open(lock_file.path, "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"another run of this job is using {self.folder}") from None
            except OSError:
                pass  # some network filesystems have no locks
            scratch.delete()
            scratch.make_folder()
            try:
                yield Path(scratch.path)
            finally:
                scratch.delete()

    def _write_manifest(self, identity: Identity, finished: dict[str, Any] | None) -> None:
        content = {"version": VERSION, "identity": identity, "finished": finished}
        with self._manifest.writing(staging_folder=self.folder) as stream:
            stream.write(json.dumps(content, indent=1).encode())
