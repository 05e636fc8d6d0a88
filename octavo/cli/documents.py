"""The documents of a file, for `octavo perplexity`."""

import reprlib
from collections.abc import Iterator
from typing import NamedTuple

from octavo.cli.options import TEXT_COLUMNS
from octavo.cli.progress import console
from octavo.engine.errors import ConfigError
from octavo.records.files import File
from octavo.records.reader import TABLE_SUFFIXES, read_records, read_text
from octavo.records.record import Record, column_key


class Document(NamedTuple):
    line: int
    text: str
    source: str | None


def read_documents(
    path: str, column: str | None, source_column: str | None, lines: bool, encoding: str | None
) -> list[Document]:
    file = File.at(path)
    if file.suffix in TABLE_SUFFIXES or lines:
        documents = list(_from_records(file, path, column, source_column, encoding))
    elif column or source_column:
        raise ConfigError(f"{path} is read as plain text; only JSONL, CSV and Parquet have columns")
    else:
        documents = [_whole_file(read_text(file, encoding))]

    filled = [document for document in documents if document.text.strip()]
    if not filled:
        raise ConfigError(f"{path} holds no text")
    if len(filled) < len(documents):
        console.print(f"Skipped {len(documents) - len(filled)} row(s) with no text.")
    return filled


def _from_records(
    file: File, path: str, column: str | None, source_column: str | None, encoding: str | None
) -> Iterator[Document]:
    columns = (column_key(column),) if column else TEXT_COLUMNS
    has_noted = False
    for record in read_records(file, columns, encoding):
        if record.note and not has_noted:
            has_noted = True
            console.print(f"{path}, line {record.line}: {record.note}")
        if record.problem:
            raise ConfigError(f"{path}, line {record.line}: {record.problem}")
        text_name = _find_column(path, record, columns)
        columns = (column_key(text_name),)  # later rows must use the first one's column
        source = None
        if source_column:
            source_name = _find_column(path, record, (column_key(source_column),))
            source = _text(path, record, source_name)
        yield Document(record.line, _text(path, record, text_name), source)


def _whole_file(text: str) -> Document:
    """Without the blank lines around it."""
    lines = text.split("\n")
    filled = [index for index, line in enumerate(lines) if line.strip()]
    first = min(filled, default=0)
    last = max(filled, default=0)
    return Document(first + 1, "\n".join(lines[first : last + 1]), None)


def _find_column(path: str, record: Record, columns: tuple[str, ...]) -> str:
    names = {column_key(name): name for name in record.fields}
    for column in columns:
        if column in names:
            return names[column]
    raise ConfigError(
        f"{path}, line {record.line}: no column is called {' or '.join(columns)}; there are"
        f" {reprlib.repr(list(record.fields))}. Choose with --column or --source-column."
    )


def _text(path: str, record: Record, column: str) -> str:
    value = record.fields[column]
    if not isinstance(value, str | None):
        raise ConfigError(
            f"{path}, line {record.line}: {column!r} must be text, got {reprlib.repr(value)}"
        )
    return value or ""
