"""Reads a job's input into its row store. A row that cannot run gets its error as its result."""

import difflib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from octavo.batch import row_requests
from octavo.batch.config import BatchConfig
from octavo.batch.results import error_result
from octavo.batch.row_store import Row, RowStore
from octavo.batch.settings import SETTINGS
from octavo.engine.errors import ConfigError, InvalidRequestError
from octavo.records.files import File
from octavo.records.reader import TABLE_SUFFIXES, read_records
from octavo.records.record import Record, column_key

_ROWS_TO_TELL_THE_FORMAT = 100
_MAX_NOTICES = 5
_ID = re.compile(r'"(custom_id|id)"\s*:\s*("(?:[^"\\]|\\.)*"|-?\d{1,100})')


def find_inputs(source: File, excluded: list[File]) -> dict[str, File]:
    """By their names in messages. Of a folder, only visible files of the known kinds count."""
    files = source.files()
    if not source.is_file():
        files = [file for file in files if not any(each.contains(file) for each in excluded)]
    root = (
        source.path if source.is_folder() else re.split(r"[*?[]", source.path)[0].rpartition("/")[0]
    )
    found = {file.path.removeprefix(root).lstrip("/"): file for file in files}
    if source.is_folder():
        found = {
            name: file
            for name, file in found.items()
            if file.suffix in (*TABLE_SUFFIXES, ".txt") and not re.search(r"(^|/)[._]", name)
        }
    if not found:
        raise ConfigError(f"no input file was found at {source}")
    return found


class Ingest:
    """After `read`, `kind` is openai or the task, and `notices` are for the user."""

    def __init__(self, row_store: RowStore, config: BatchConfig) -> None:
        self.kind: str = config.task
        self.num_refused = 0
        self.notices: list[str] = []
        self._row_store = row_store
        self._config = config
        self._seed = config.engine_config().seed

    def read(self, files: dict[str, File]) -> None:
        records = self._records(files)
        first = list(islice(records, _ROWS_TO_TELL_THE_FORMAT))
        self._choose_kind([record.fields for _, record in first])
        for name, record in chain(first, records):
            self._add(name, record)
        if not self._row_store.num_rows:
            raise ConfigError(f"{File.at(self._config.input)} holds no rows")
        if self.num_refused == self._row_store.num_rows:
            raise ConfigError(f"no row can run. {self.notices[0]}")
        if self.num_refused > _MAX_NOTICES:
            self.notices.append(f"{self.num_refused - _MAX_NOTICES:,} more rows cannot run.")
        if self.kind == "generate":
            self._notice_misspellings({name for _, record in first for name in record.fields})

    def _records(self, files: dict[str, File]) -> Iterator[tuple[str, Record]]:
        column = self._config.column
        columns = (column_key(column),) if column else row_requests.PROMPT_COLUMNS
        for name, file in files.items():
            for record in read_records(file, columns, self._config.encoding):
                yield name, record

    def _choose_kind(self, first_rows: list[dict[str, Any]]) -> None:
        config = self._config
        if any(map(row_requests.is_openai, first_rows)):
            self.kind = "openai"
            if config.task != "generate" or config.chat or config.column:
                raise ConfigError("task, chat and column do not apply to OpenAI's batch format")

    def _add(self, file: str, record: Record) -> None:
        fields = row_requests.canonical(record.fields or _salvaged_id(record.text or ""))
        if (row_id := row_requests.given_id(fields)) is None:
            row_id = f"row-{self._row_store.num_rows + 1}"
        number = self._row_store.add_row(Row(file, record.line, row_id, fields, record.text))
        key = row_requests.row_key(row_id, self._seed)
        try:
            if record.problem:
                raise InvalidRequestError("row", f"cannot be read: {record.problem}")
            if earlier := self._row_store.claim_key(key, number):
                where = f"{earlier.file}, line {earlier.line}"
                raise InvalidRequestError("id", f"{row_id!r} is a duplicate of the one in {where}")
            make_order = (
                row_requests.openai_order if self.kind == "openai" else row_requests.native_order
            )
            self._row_store.add_order(number, make_order(fields, key, self._config))
        except InvalidRequestError as error:
            self._row_store.add_result(
                number, json.dumps(error_result(error, self.kind)), failed=True
            )
            self.num_refused += 1
            if self.num_refused <= _MAX_NOTICES:
                self.notices.append(f"{file}, line {record.line}: {error}")

    def _notice_misspellings(self, columns: set[str]) -> None:
        for name in sorted(set(map(column_key, columns)) - row_requests.KNOWN_COLUMNS):
            if nearest := difflib.get_close_matches(name, SETTINGS, n=1, cutoff=0.8):
                self.notices.append(f"The column {name!r} only passes through. Is it {nearest[0]}?")


def _salvaged_id(line: str) -> dict[str, Any]:
    """From a line that is not valid JSON."""
    with suppress(ValueError):
        if match := _ID.search(line):
            return {match[1]: json.loads(match[2])}
    return {}
