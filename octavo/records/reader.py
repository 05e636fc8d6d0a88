"""Reads JSON Lines, JSON, CSV, Parquet and plain lines, by the file's suffix."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import pyarrow
import pyarrow.parquet

from octavo.engine.errors import ConfigError, InvalidRequestError
from octavo.engine.structured import check_nesting
from octavo.records.delimited import delimited_records
from octavo.records.files import File, explaining
from octavo.records.record import Record, encoding_problem

TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def read_records(file: File, columns: Sequence[str], encoding: str | None) -> Iterator[Record]:
    """Blank lines are skipped, and a row that cannot be read comes with its problem.

    `columns` are the `column_key`s that may hold a row's text. A bare line gets the first.
    """
    if file.suffix == ".parquet":
        return _parquet_records(file)
    if file.suffix in (".csv", ".tsv"):
        return delimited_records(file, columns, encoding)
    numbered = enumerate(file.lines(encoding), 1)
    lines = ((number, line.rstrip("\n")) for number, line in numbered if line.strip())
    if file.suffix in TABLE_SUFFIXES:
        return _json_records(file, lines, columns[0])
    return (_line_record(number, line, columns[0]) for number, line in lines)


def read_text(file: File, encoding: str | None) -> str:
    lines = list(file.lines(encoding))
    for number, line in enumerate(lines, 1):
        if problem := encoding_problem(line):
            raise ConfigError(f"{file}, line {number}: {problem}")
    return "".join(lines)


def stored_schema(file: File) -> pyarrow.Schema | None:
    if file.suffix != ".parquet":
        return None
    with _parquet(file) as parquet:
        return parquet.schema_arrow


def _line_record(number: int, line: str, column: str) -> Record:
    problem = encoding_problem(line)
    return Record(number, {}, problem, line) if problem else Record(number, {column: line})


def _json_records(file: File, lines: Iterator[tuple[int, str]], column: str) -> Iterator[Record]:
    if (first := next(lines, None)) is None:
        return
    lines = chain([first], lines)
    if first[1].lstrip().startswith("["):
        held = list(lines)
        if (items := _as_array(file, held)) is not None:
            yield from (_json_record(n, item, column) for n, item in enumerate(items, 1))
            return
        lines = iter(held)
    for number, line in lines:
        problem = encoding_problem(line)
        try:
            value = {} if problem else json.loads(line.lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            problem = _not_json(error)
        record = Record(number, {}, problem) if problem else _json_record(number, value, column)
        yield record._replace(text=line) if record.problem else record


def _as_array(file: File, lines: list[tuple[int, str]]) -> list[Any] | None:
    """None if the file is not one array, but may be one value a line."""
    try:
        items: list[Any] = json.loads("\n".join(line for _, line in lines))
    except (ValueError, RecursionError) as error:
        if file.suffix != ".json":
            return None
        number = lines[getattr(error, "lineno", 1) - 1][0]
        raise ConfigError(f"{file}, line {number}: {_not_json(error)}") from None
    for number, line in lines:
        if problem := encoding_problem(line):
            raise ConfigError(f"{file}, line {number}: {problem}")
    return items


def _json_record(number: int, value: Any, column: str) -> Record:
    try:
        check_nesting("it", value)
    except InvalidRequestError as error:
        return Record(number, {}, str(error))
    return Record(number, value if isinstance(value, dict) else {column: value})


def _not_json(error: Exception) -> str:
    reason = (
        f"{error.msg} (character {error.colno})"
        if isinstance(error, json.JSONDecodeError)
        else error
    )
    return f"not valid JSON: {reason}. Each line must hold one object, or the file one array."


def _parquet_records(file: File) -> Iterator[Record]:
    with _parquet(file) as parquet:
        number = 1
        for batch in parquet.iter_batches(1024):
            yield from _arrow_records(batch, number)
            number += len(batch)


def _arrow_records(batch: pyarrow.RecordBatch, first: int) -> list[Record]:
    try:
        return [Record(number, row) for number, row in enumerate(batch.to_pylist(), first)]
    except (OverflowError, ValueError) as error:  # such as a date that Python cannot hold
        if len(batch) == 1:
            return [Record(first, {}, f"a cell is out of range: {error}")]
        return [r for i in range(len(batch)) for r in _arrow_records(batch.slice(i, 1), first + i)]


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
