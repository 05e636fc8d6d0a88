"""What a job has saved so far. Only the driver writes it, and every write is atomic.

job.json        {"version", "identity", "arithmetic", "finished"}; the last is null, or the counts
results/*.arrow Arrow IPC streams of (number, result, failed); rows are numbered from 1

A result file is named by its SHA-256. Octavo 0.1.0 gave it a random, shorter name, and stored no
"arithmetic".
"""

import fcntl
import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from octavo.batch.identity import Arithmetic, Identity
from octavo.engine.errors import ConfigError
from octavo.records.files import File, explaining

VERSION = 1

_COMPRESSED = pa.ipc.IpcWriteOptions(compression="zstd")
_DIGEST_LENGTH = 64


class Saved(NamedTuple):
    results: pa.Table | None  # None if the file is damaged
    is_verified: bool  # it had a checksum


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
            if version == VERSION:
                _check_manifest(manifest)
        except (ValueError, KeyError, TypeError):
            raise ConfigError(f"{self._manifest} is damaged; --overwrite starts again") from None
        if version != VERSION:
            raise ConfigError(f"{self._manifest} has version {version}; it needs a newer Octavo")
        return manifest

    def start(self, identity: Identity, arithmetic: Arithmetic) -> None:
        self._manifest.delete()  # first, so that no result is ever taken for another job's
        self._results.delete()
        self._write_manifest(identity=identity, arithmetic=arithmetic, finished=None)

    def save(self, results: pa.Table) -> None:
        buffer = pa.BufferOutputStream()
        with pa.ipc.new_stream(buffer, results.schema, options=_COMPRESSED) as writer:
            writer.write_table(results)
        content = buffer.getvalue().to_pybytes()
        self._results.make_folder()
        file = self._results / f"{hashlib.sha256(content).hexdigest()}.arrow"
        with file.writing(staging_folder=self._results) as stream:
            stream.write(content)

    def saved(self) -> Iterator[Saved]:
        for file in self._results.files():
            if file.suffix != ".arrow":
                continue
            content = file.read_bytes()
            digest = file.name.removesuffix(".arrow")
            has_digest = len(digest) == _DIGEST_LENGTH
            if not has_digest:
                yield Saved(_if_plausible(content), is_verified=False)
            elif hashlib.sha256(content).hexdigest() == digest:
                yield Saved(pa.ipc.open_stream(content).read_all(), is_verified=True)
            else:
                yield Saved(None, is_verified=True)

    def finish(self, identity: Identity, counts: dict[str, Any]) -> None:
        self._write_manifest(identity=identity, finished=counts)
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

    def _write_manifest(self, **entries: Any) -> None:
        content = {"version": VERSION, **entries}
        with self._manifest.writing(staging_folder=self.folder) as stream:
            stream.write(json.dumps(content, indent=1).encode())


def _check_manifest(manifest: dict[str, Any]) -> None:
    """Raises `KeyError` or `TypeError` if it lacks something that a job will read."""
    files, _, _ = itemgetter("input", "model", "settings")(manifest["identity"])
    for file in files:
        itemgetter("name", "sha256")(file)
    if manifest["finished"] is not None:
        itemgetter("rows", "errors")(manifest["finished"])


def _if_plausible(content: bytes) -> pa.Table | None:
    """Without a checksum, only damage that breaks the format shows."""
    try:
        results = pa.ipc.open_stream(content).read_all().select(["number", "result", "failed"])
        results.validate(full=True)
        for result in results["result"].to_pylist():
            json.loads(result)["error"]
    except (KeyError, OSError, TypeError, ValueError, pa.ArrowException):
        return None
    return results
