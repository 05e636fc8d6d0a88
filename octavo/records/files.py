"""A file by its path or URI."""

import glob
import hashlib
import io
import json
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import IO, Any, Self

import pyarrow
from pyarrow import fs

from octavo.engine.errors import ConfigError, redacted

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_OBJECT_STORES = ("s3", "gcs", "abfs")  # an object appears whole, and moving one copies it
# A slash ends the password early, and the rest of it would be shown as part of the path.
_SLASH_IN_PASSWORD = re.compile(r"(s3|gs|gcs|abfss?)://[^/@]*:[^/@]*/.*@")


@dataclass(frozen=True)
class File:
    """A file, a folder or a glob, on a pyarrow filesystem. It need not exist."""

    filesystem: Any
    path: str

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> Self:
        location = os.fspath(location)
        if "://" not in location:
            return cls(fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(location)))
        try:
            if _SLASH_IN_PASSWORD.match(location):
                raise ValueError("write each / in the password as %2F")
            filesystem, path = fs.FileSystem.from_uri(location)
        except (OSError, ImportError, ValueError, pyarrow.ArrowException) as error:
            raise ConfigError(redacted(f"cannot open {location}: {error}", location)) from None
        return cls(filesystem, path.rstrip("/"))

    def __str__(self) -> str:
        """Not the URI, which may hold a password."""
        here = os.path.join(os.getcwd(), "")
        return self.path.removeprefix(here) if self.is_local else self.path

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=posixpath.join(self.path, name))

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def suffix(self) -> str:
        """In lower case, and without a compression's: `.csv` for `a.CSV.gz`."""
        stem, suffix = posixpath.splitext(self.name.lower())
        return posixpath.splitext(stem)[1] if suffix in _CODECS else suffix

    def is_file(self) -> bool:
        return bool(self._type() == fs.FileType.File)

    def is_folder(self) -> bool:
        return bool(self._type() == fs.FileType.Directory)

    def contains(self, other: "File") -> bool:
        return self.is_local == other.is_local and f"{other.path}/".startswith(f"{self.path}/")

    def files(self) -> list[Self]:
        """This file, the files at any depth of this folder, or those that match this glob."""
        if self.is_file():
            return [self]
        with explaining("list", self):
            if self.is_folder():
                found = self.filesystem.get_file_info(fs.FileSelector(self.path, recursive=True))
            elif glob.has_magic(self.path):
                from fsspec.implementations.arrow import ArrowFSWrapper

                matches = ArrowFSWrapper(self.filesystem).glob(self.path)
                found = self.filesystem.get_file_info(matches)
            else:
                found = []
        paths = sorted(info.path for info in found if info.is_file)
        return [replace(self, path=path) for path in paths]

    def digest(self) -> str:
        with explaining("read", self), self._open() as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    def read_bytes(self) -> bytes:
        with explaining("read", self), self._open() as stream:
            return stream.read()

    def lines(self, encoding: str | None) -> Iterator[str]:
        """Without a byte order mark, and with "\\n" for every kind of line end.

        Bytes that do not decode become lone surrogates, so that they spoil only their own line.
        """
        _, last_suffix = posixpath.splitext(self.name.lower())
        with explaining("read", self), self._open(_CODECS.get(last_suffix)) as stream:
            encoding = encoding or json.detect_encoding(stream.peek(4)[:4])
            try:
                text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
                first_line = text.readline().removeprefix("\ufeff")
                if first_line:
                    yield first_line
                yield from text
            except LookupError:
                raise ConfigError(f"no encoding is called {encoding!r}") from None
            except UnicodeError as error:
                raise ConfigError(f"{self} is not {encoding} text: {error}") from None

    @contextmanager
    def writing(self, staging_folder: "File") -> Iterator[IO[bytes]]:
        """An atomic write: the file is staged, synced to disk, and only then moved into place."""
        in_place = self.filesystem.type_name in _OBJECT_STORES
        staged = self if in_place else staging_folder / f"{self.name}.partial"
        try:
            with explaining("write", self):
                if self.is_local:
                    with open(staged.path, "wb") as local:
                        yield local
                        local.flush()
                        os.fsync(local.fileno())
                else:
                    with self.filesystem.open_output_stream(staged.path, None) as remote:
                        yield remote
                if not in_place:
                    self.filesystem.move(staged.path, self.path)
        except BaseException:
            with suppress(ConfigError):
                staged.delete()
            raise

    def make_folder(self) -> None:
        with explaining("create", self):
            self.filesystem.create_dir(self.path)

    def delete(self) -> None:
        with explaining("delete", self):
            if self.is_folder():
                self.filesystem.delete_dir(self.path)
            elif self.is_file():
                self.filesystem.delete_file(self.path)

    def _type(self) -> Any:
        with explaining("reach", self):
            return self.filesystem.get_file_info(self.path).type

    def _open(self, codec: str | None = None) -> io.BufferedReader:
        if self.is_local and codec is None:
            return open(self.path, "rb")  # pyarrow cannot read a pipe
        return io.BufferedReader(self.filesystem.open_input_stream(self.path, codec), 2**20)


@contextmanager
def explaining(action: str, file: File) -> Iterator[None]:
    """Turn an `OSError` into "cannot <action> <file>: <reason>"."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise ConfigError(f"cannot {action} {file}: {reason}") from None
