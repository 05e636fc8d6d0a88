"""Reads JSON Lines, JSON, CSV, Parquet and plain lines, by the file's suffix."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import pyarrow
import pyarrow.parquet

from octavo.engine.errors import ConfigError, InvalidRequestError
from octavo.engine.structured import check_nesting
from octavo.records.delimited import delimited_records
from octavo.records.files import File, explaining
from octavo.records.record import Record, column_key, distinct_names, encoding_problem

TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

_PARQUET_BATCH_ROWS = 1024
_MAX_LINES_BEFORE = 5  # of comments, before a document
_NOT_SPACE = re.compile(r"\S")

_NumberedLine = tuple[int, str]


def read_records(file: File, columns: Sequence[str], encoding: str | None) -> Iterator[Record]:
    """Blank lines are skipped, and a row that cannot be read comes with its problem.

    `columns` are the `column_key`s that may hold a row's text. A bare line gets the first.
    """
    if file.suffix == ".parquet":
        return _parquet_records(file, columns)
    if file.suffix in (".csv", ".tsv"):
        return delimited_records(file, columns, encoding)
    numbered = enumerate(file.lines(encoding), 1)
    lines = ((number, line.rstrip("\n")) for number, line in numbered if line.strip())
    if file.suffix in TABLE_SUFFIXES:
        return _json_records(file, lines, columns[0])
    return (_line_record(number, line, columns[0]) for number, line in lines)


def read_text(file: File, encoding: str | None) -> str:
    lines = list(file.lines(encoding))
    _check_encoding(file, enumerate(lines, 1))
    return "".join(lines)


def stored_schema(file: File) -> pyarrow.Schema | None:
    if file.suffix != ".parquet":
        return None
    with _parquet(file) as parquet:
        return parquet.schema_arrow


def _check_encoding(file: File, lines: Iterable[_NumberedLine]) -> None:
    for number, line in lines:
        problem = encoding_problem(line)
        if problem:
            raise ConfigError(f"{file}, line {number}: {problem}")


def _line_record(number: int, line: str, column: str) -> Record:
    problem = encoding_problem(line)
    if problem:
        return Record(number, {}, problem, line)
    return Record(number, {column: line})


def _json_records(file: File, lines: Iterator[_NumberedLine], column: str) -> Iterator[Record]:
    """The file may be one array, one or more indented objects, or have one value a line."""
    first = next(lines, None)
    if first is None:
        return
    lines = chain([first], lines)
    start = first[1].strip()
    is_array = start.startswith("[")
    if is_array or not _is_json(start):
        all_lines = list(lines)
        try:
            records = (_array_records if is_array else _object_records)(all_lines, column)
        except (ValueError, RecursionError) as error:
            if _is_one_document(file, all_lines):
                raise _invalid_json(file, all_lines, error) from None
            lines = iter(all_lines)
        else:
            _check_encoding(file, all_lines)
            yield from records
            return
    for number, line in lines:
        yield _json_line_record(number, line, column)


def _is_one_document(file: File, lines: list[_NumberedLine]) -> bool:
    """Of a file that cannot be parsed whole. Otherwise it is JSON Lines with some broken rows."""
    texts = [text.strip() for _, text in lines]
    if "[" in texts[:_MAX_LINES_BEFORE] or "{" in texts[:_MAX_LINES_BEFORE]:
        return True
    has_a_row = any(text.startswith("{") and _is_json(text) for text in texts)
    return file.suffix == ".json" and (texts[0].startswith("[") or not has_a_row)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _array_records(lines: list[_NumberedLine], column: str) -> list[Record]:
    items = json.loads("\n".join(line for _, line in lines))
    return [_json_record(number, item, column) for number, item in enumerate(items, 1)]


def _object_records(lines: list[_NumberedLine], column: str) -> list[Record]:
    text = "\n".join(line for _, line in lines).strip()
    decoder = json.JSONDecoder()
    records = []
    start = 0
    index = 0  # of the line that `start` is on
    while start < len(text):
        value, end = decoder.raw_decode(text, start)
        number, _ = lines[index]
        records.append(_json_record(number, value, column)._replace(was_read_otherwise=True))
        following = _NOT_SPACE.search(text, end)
        end = following.start() if following else len(text)
        index += text.count("\n", start, end)
        start = end
    return records


def _invalid_json(file: File, lines: list[_NumberedLine], error: Exception) -> ConfigError:
    # The parser saw no blank lines, so its line numbers are not the file's.
    number, _ = lines[getattr(error, "lineno", 1) - 1]
    return ConfigError(f"{file}, line {number}: {_json_problem(error)}")


def _json_line_record(number: int, line: str, column: str) -> Record:
    problem = encoding_problem(line)
    if problem:
        return Record(number, {}, problem, line)
    try:
        value = json.loads(line.lstrip("\ufeff"))  # concatenated files keep their byte order marks
    except (ValueError, RecursionError) as error:
        return Record(number, {}, _json_problem(error), line)
    return _json_record(number, value, column, line)


def _json_record(number: int, value: Any, column: str, line: str | None = None) -> Record:
    try:
        check_nesting("it", value)
    except InvalidRequestError as error:
        return Record(number, {}, str(error), line)
    fields = value if isinstance(value, dict) else {column: value}
    return Record(number, fields)


def _json_problem(error: Exception) -> str:
    reason = str(error)
    if isinstance(error, json.JSONDecodeError):
        reason = f"{error.msg} (character {error.colno})"
    return f"not valid JSON: {reason}. Each line must hold one object, or the file one array."


def _parquet_records(file: File, columns: Sequence[str]) -> Iterator[Record]:
    with _parquet(file) as parquet:
        names = parquet.schema_arrow.names
        for name in names:
            if column_key(name) in columns and names.count(name) > 1:
                raise ConfigError(f"{file}: two columns are called {name!r}")
        distinct = distinct_names(names)
        number = 1
        for batch in parquet.iter_batches(_PARQUET_BATCH_ROWS):
            yield from _arrow_records(batch.rename_columns(distinct), number)
            number += len(batch)


def _arrow_records(batch: pyarrow.RecordBatch, first_number: int) -> list[Record]:
    """If a cell has no Python value, such as a date out of range, only its row is lost."""
    try:
        return [Record(number, row) for number, row in enumerate(batch.to_pylist(), first_number)]
    except (OverflowError, ValueError) as error:
        if len(batch) == 1:
            return [Record(first_number, {}, f"a cell is out of range: {error}")]
    records = []
    for index in range(len(batch)):
        records += _arrow_records(batch.slice(index, 1), first_number + index)
    return records


@contextmanager
def _parquet(file: File) -> Iterator[pyarrow.parquet.ParquetFile]:
    try:
        with (
            explaining("read", file),
            pyarrow.parquet.ParquetFile(
                file.path, filesystem=file.filesystem, buffer_size=2**20, pre_buffer=False
            ) as parquet,
        ):
            yield parquet
    except (UnicodeError, pyarrow.ArrowException) as error:
        raise ConfigError(f"cannot read {file} as Parquet: {error}") from None
