"""Reads a job's input into its row store. A row that cannot run gets its error as its result."""

import json
import math
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from octavo.batch import row_requests
from octavo.batch.columns import CHAT_COLUMNS, PROMPT_COLUMNS, ColumnReport, canonical
from octavo.batch.config import BatchConfig
from octavo.batch.results import error_result
from octavo.batch.row_store import Row, RowStore
from octavo.batch.settings import chat_options
from octavo.engine.errors import ConfigError, InvalidRequestError
from octavo.records.files import File
from octavo.records.reader import TABLE_SUFFIXES, read_records
from octavo.records.record import Record, column_key

_ROWS_TO_DETECT_FORMAT = 100
_MAX_NOTICES = 5
_PLAIN_CHAT = chat_options({})
_ID = re.compile(r'"(custom_id|id)"\s*:\s*("(?:[^"\\]|\\.)*"|-?\d{1,100})')


def find_inputs(source: File, excluded: list[File]) -> dict[str, File]:
    """By their names in messages. Of a folder, only visible files of the known kinds count."""
    files = source.files()
    if not source.is_file():
        files = [file for file in files if not any(each.contains(file) for each in excluded)]
    is_folder = source.is_folder()
    root = source.path if is_folder else _folder_before_wildcards(source.path)
    found = {file.path.removeprefix(root).lstrip("/"): file for file in files}
    if is_folder:
        found = {name: file for name, file in found.items() if _is_input(name, file)}
    if not found:
        raise ConfigError(f"no input file was found at {source}")
    return found


def _folder_before_wildcards(path: str) -> str:
    literal_start = re.split(r"[*?[]", path)[0]
    folder, _, _ = literal_start.rpartition("/")
    return folder


def _is_input(relative_path: str, file: File) -> bool:
    is_hidden = any(part.startswith((".", "_")) for part in relative_path.split("/"))
    return not is_hidden and file.suffix in (*TABLE_SUFFIXES, ".txt")


class Ingest:
    """After `read`, `kind` is "openai" or the job's task, and `notices` are for the user."""

    def __init__(self, row_store: RowStore, config: BatchConfig) -> None:
        self.kind: str = config.task
        self.num_refused = 0
        self.notices: list[str] = []
        # From this row on, a result that Octavo 0.1.0 saved may be of another row or prompt.
        self.first_changed_row = math.inf
        self._columns = ColumnReport([*config.data_columns, column_key(config.column or "")])
        self._refusals: list[str] = []
        self._noted_files: set[str] = set()
        self._row_store = row_store
        self._config = config
        self._seed = config.engine_config().seed

    def read(self, files: dict[str, File]) -> None:
        records = self._records(files)
        head = list(islice(records, _ROWS_TO_DETECT_FORMAT))
        self._choose_kind([record.fields for _, record in head])
        parquet_files = {name for name, file in files.items() if file.suffix == ".parquet"}
        for file_name, record in chain(head, records):
            self._add(file_name, record, from_arrow=file_name in parquet_files)

        if not self._row_store.num_rows:
            raise ConfigError(f"{File.at(self._config.input)} holds no rows")
        if self.num_refused == self._row_store.num_rows:
            reasons = [self._refusals[0], *self.notices, *self._columns.notices()]
            raise ConfigError("no row can run. " + "\n".join(reasons))
        self.notices += self._refusals
        if self.num_refused > _MAX_NOTICES:
            self.notices.append(f"{self.num_refused - _MAX_NOTICES:,} more rows cannot run.")
        self.notices += self._columns.notices()

    def _records(self, files: dict[str, File]) -> Iterator[tuple[str, Record]]:
        column = self._config.column
        columns = (column_key(column),) if column else PROMPT_COLUMNS
        for name, file in files.items():
            for record in read_records(file, columns, self._config.encoding):
                yield name, record

    def _choose_kind(self, first_rows: list[dict[str, Any]]) -> None:
        config = self._config
        if any(map(row_requests.is_openai, first_rows)):
            self.kind = "openai"
            if config.task != "generate" or config.chat or config.column:
                raise ConfigError("task, chat and column do not apply to OpenAI's batch format")

    def _add(self, file_name: str, record: Record, from_arrow: bool) -> None:
        fields = record.fields or _salvaged_id(record.text or "")
        fields = canonical(fields, self._config.data_columns, self._config.task)
        row_id = row_requests.given_id(fields)
        if row_id is None:
            row_id = f"row-{self._row_store.num_rows + 1}"
        row = Row(file_name, record.line, row_id, fields, record.text)
        number = self._row_store.add_row(row)
        if record.was_read_otherwise:
            self.first_changed_row = min(self.first_changed_row, number)
        if record.note and file_name not in self._noted_files:
            self._noted_files.add(file_name)
            if len(self._noted_files) <= _MAX_NOTICES:
                self.notices.append(f"{file_name}, line {record.line}: {record.note}")
        try:
            if record.problem:
                raise InvalidRequestError("row", f"cannot be read: {record.problem}")
            self._row_store.add_request(number, self._request(number, row, from_arrow))
        except InvalidRequestError as error:
            self._refuse(number, row, error)

    def _request(self, number: int, row: Row, from_arrow: bool) -> str:
        key = row_requests.row_key(row.id, self._seed)
        earlier = self._row_store.claim_key(key, number)
        if earlier is not None:
            where = f"{earlier.file}, line {earlier.line}"
            raise InvalidRequestError("id", f"{row.id!r} is a duplicate of the one in {where}")
        filled = {name for name, value in row.fields.items() if row_requests.is_set(value)}
        if self.kind == "openai":
            self._columns.add(passed=filled, obeyed=())
            return row_requests.openai_request(row.fields, key, self._config, from_arrow=from_arrow)

        prompt = row_requests.prompt_of(row.fields, self._config)
        options = row_requests.options_of(row.fields, prompt, self._config)
        self._columns.add(passed=filled - options.keys(), obeyed=options)
        if options.keys() & CHAT_COLUMNS and chat_options(options) != _PLAIN_CHAT:
            self.first_changed_row = min(self.first_changed_row, number)
        return row_requests.native_request(prompt, options, key, from_arrow=from_arrow)

    def _refuse(self, number: int, row: Row, error: InvalidRequestError) -> None:
        result = json.dumps(error_result(error, self.kind))
        self._row_store.add_result(number, result, failed=True)
        self.num_refused += 1
        if self.num_refused <= _MAX_NOTICES:
            self._refusals.append(f"{row.file}, line {row.line}: {error}")


def _salvaged_id(line: str) -> dict[str, Any]:
    """The id field of a line that is not valid JSON, if one can be found."""
    match = _ID.search(line)
    if match is None:
        return {}
    try:
        return {match[1]: json.loads(match[2])}
    except ValueError:
        return {}
