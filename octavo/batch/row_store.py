"""A job's rows in SQLite, which sorts and joins millions of them in a fixed amount of memory.

It is scratch: every run builds it anew from the input and the checkpoint.
"""

import json
import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

_SHARED_PREFIX = 96  # characters of a row request; fewer would hardly fill a KV block


class Row(NamedTuple):
    file: str
    line: int
    id: Any
    fields: dict[str, Any]
    unreadable: str | None  # the row's text, if it had no fields to give


class Chunk(NamedTuple):
    """Consecutive rows of the sorted queue."""

    database: str
    places: range


class RowStore:
    def __init__(self, folder: Path) -> None:
        self.num_rows = 0
        self._queue_path = folder / "queue.sqlite"
        self._db = _scratch_database(folder / "rows.sqlite")
        self._db.executescript(
            """
            CREATE TABLE rows (number INTEGER PRIMARY KEY, row BLOB);
            CREATE TABLE requests (number INTEGER PRIMARY KEY, content TEXT);
            CREATE TABLE results (number INTEGER PRIMARY KEY, failed INTEGER, content TEXT);
            CREATE TABLE keys (key TEXT PRIMARY KEY, number INTEGER) WITHOUT ROWID;
            """
        )

    def close(self) -> None:
        self._db.close()

    def add_row(self, row: Row) -> int:
        """Returns its number, counted from 1."""
        self.num_rows += 1
        pickled = pickle.dumps(tuple(row))  # a Parquet cell may be any Python value
        self._db.execute("INSERT INTO rows VALUES (?, ?)", (self.num_rows, pickled))
        return self.num_rows

    def claim_key(self, key: str, number: int) -> Row | None:
        """Give the key to row `number`, or return the earlier row that has it."""
        if self._db.execute("INSERT OR IGNORE INTO keys VALUES (?, ?)", (key, number)).rowcount:
            return None
        query = "SELECT row FROM keys JOIN rows USING (number) WHERE key = ?"
        [pickled] = self._db.execute(query, (key,)).fetchone()
        return Row(*pickle.loads(pickled))

    def add_request(self, number: int, request: str) -> None:
        self._db.execute("INSERT INTO requests VALUES (?, ?)", (number, request))

    def add_result(self, number: int, result: str, failed: bool) -> bool:
        """False if the row has one already: the first stands, so no row comes out twice."""
        insert = "INSERT OR IGNORE INTO results VALUES (?, ?, ?)"
        return bool(self._db.execute(insert, (number, failed, result)).rowcount)

    def queue_unsaved(self, chunk_rows: int) -> list[Chunk]:
        """Sort the rows that have no result by their prompts, and cut them into chunks.

        A chunk goes to one engine, so it grows up to twice `chunk_rows` to keep a prefix together.
        """
        self._queue_path.unlink(missing_ok=True)
        unsaved = self._db.execute(
            "SELECT number, content FROM requests WHERE number NOT IN (SELECT number FROM results)"
            " ORDER BY content"
        )
        boundaries = [0]
        previous = ""
        place = 0
        with closing(_scratch_database(self._queue_path)) as queue, queue:
            queue.execute("CREATE TABLE queue (place INTEGER PRIMARY KEY, number INTEGER, content)")
            for place, (number, request) in enumerate(unsaved):
                queue.execute("INSERT INTO queue VALUES (?, ?, ?)", (place, number, request))
                max_size = 2 * chunk_rows if _share_prefix(previous, request) else chunk_rows
                if place - boundaries[-1] >= max_size:
                    boundaries.append(place)
                previous = request
        boundaries.append(place + 1)
        database = str(self._queue_path)
        return [Chunk(database, range(start, end)) for start, end in pairwise(boundaries)]

    def rows(self) -> Iterator[tuple[Row, dict[str, Any]]]:
        """In input order, each with its result."""
        query = "SELECT row, content FROM rows JOIN results USING (number) ORDER BY number"
        for row, result in self._db.execute(query):
            yield Row(*pickle.loads(row)), json.loads(result)


def read_chunk(chunk: Chunk) -> pa.Table:
    """The chunk's row numbers and requests. Any process on the driver's machine may call this."""
    uri = f"{Path(chunk.database).as_uri()}?immutable=1"
    with closing(sqlite3.connect(uri, uri=True)) as queue:
        query = "SELECT number, content FROM queue WHERE place >= ? AND place < ?"
        rows = queue.execute(query, (chunk.places.start, chunk.places.stop)).fetchall()
    numbers, requests = zip(*rows, strict=True)
    return pa.table({"number": numbers, "request": requests})


def _share_prefix(request: str, other: str) -> bool:
    return request[:_SHARED_PREFIX] == other[:_SHARED_PREFIX]


def _scratch_database(path: Path) -> sqlite3.Connection:
    database = sqlite3.connect(f"{path.as_uri()}?nolock=1", uri=True)
    database.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;")
    return database
