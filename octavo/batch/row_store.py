"""A job's rows in SQLite, which sorts and joins millions of them in a fixed amount of memory.

It is scratch: every run builds it anew from the input and the checkpoint.
"""

import json
import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

_SHARED_PREFIX = 96  # characters of an order; fewer would hardly fill a KV block


class Row(NamedTuple):
    file: str
    line: int
    id: Any
    fields: dict[str, Any]
    unreadable: str | None  # the row's text, if it had no fields to give


class Chunk(NamedTuple):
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
            CREATE TABLE orders (number INTEGER PRIMARY KEY, content TEXT);
            CREATE TABLE results (number INTEGER PRIMARY KEY, failed INTEGER, content TEXT);
            CREATE TABLE keys (key TEXT PRIMARY KEY, number INTEGER) WITHOUT ROWID;
            """
        )

    def close(self) -> None:
        self._db.close()

    def add_row(self, row: Row) -> int:
        """Returns its number. Pickled, since a Parquet cell may be any Python value."""
        self.num_rows += 1
        self._db.execute(
            "INSERT INTO rows VALUES (?, ?)", (self.num_rows, pickle.dumps(tuple(row)))
        )
        return self.num_rows

    def claim_key(self, key: str, number: int) -> Row | None:
        """The earlier row that has this key, if there is one."""
        if self._db.execute("INSERT OR IGNORE INTO keys VALUES (?, ?)", (key, number)).rowcount:
            return None
        query = "SELECT row FROM keys JOIN rows USING (number) WHERE key = ?"
        return Row(*pickle.loads(self._db.execute(query, (key,)).fetchone()[0]))

    def add_order(self, number: int, order: str) -> None:
        self._db.execute("INSERT INTO orders VALUES (?, ?)", (number, order))

    def add_result(self, number: int, result: str, failed: bool) -> bool:
        """False if the row has one already: the first stands, so no row comes out twice."""
        insert = "INSERT OR IGNORE INTO results VALUES (?, ?, ?)"
        return bool(self._db.execute(insert, (number, failed, result)).rowcount)

    def queue_unsaved(self, chunk_rows: int) -> list[Chunk]:
        """Sort the rows without a result by their prompts, and cut where few tokens are shared."""
        self._queue_path.unlink(missing_ok=True)
        orders = self._db.execute(
            "SELECT number, content FROM orders WHERE number NOT IN (SELECT number FROM results)"
            " ORDER BY content"
        )
        starts, previous, place = [0], "", 0
        with closing(_scratch_database(self._queue_path)) as queue, queue:
            queue.execute("CREATE TABLE queue (place INTEGER PRIMARY KEY, number INTEGER, content)")
            for place, (number, order) in enumerate(orders):
                queue.execute("INSERT INTO queue VALUES (?, ?, ?)", (place, number, order))
                size = place - starts[-1]
                if size >= 2 * chunk_rows or (size >= chunk_rows and not _related(previous, order)):
                    starts.append(place)
                previous = order
        ends = [*starts[1:], place + 1]
        return [Chunk(str(self._queue_path), places) for places in map(range, starts, ends)]

    def rows(self) -> Iterator[tuple[Row, dict[str, Any]]]:
        """In input order, each with its result."""
        query = "SELECT row, content FROM rows JOIN results USING (number) ORDER BY number"
        for row, result in self._db.execute(query):
            yield Row(*pickle.loads(row)), json.loads(result)


def read_chunk(chunk: Chunk) -> pa.Table:
    """From any process on the driver's machine."""
    with closing(
        sqlite3.connect(f"{Path(chunk.database).as_uri()}?immutable=1", uri=True)
    ) as queue:
        query = "SELECT number, content FROM queue WHERE place >= ? AND place < ?"
        rows = queue.execute(query, (chunk.places.start, chunk.places.stop)).fetchall()
    numbers, orders = zip(*rows, strict=True)
    return pa.table({"number": numbers, "order": orders})


def _related(order: str, other: str) -> bool:
    return order[:_SHARED_PREFIX] == other[:_SHARED_PREFIX]


def _scratch_database(path: Path) -> sqlite3.Connection:
    database = sqlite3.connect(f"{path.as_uri()}?nolock=1", uri=True)
    database.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;")
    return database
