"""The documents of a file, for `octavo perplexity`."""

import reprlib
from pathlib import Path
from typing import NamedTuple

from octavo.cli.progress import console
from octavo.engine.errors import ConfigError
from octavo.records import Record, column_key, is_table, read_records, read_text

TEXT_COLUMNS = ("text", "target", "content", "document", "prompt")


class Document(NamedTuple):
    line: int
    text: str
    source: str | None


def read_documents(
    path: Path, column: str | None, source_column: str | None, lines: bool, encoding: str | None
) -> list[Document]:
    if is_table(path) or lines:
        columns = (column_key(column),) if column else TEXT_COLUMNS
        documents = []
        for record in read_records(path, columns, encoding):
            columns = (_find_column(path, record, columns),)  # the first row settles it
            source = None
            if source_column:
                source = _text(
                    path, record, _find_column(path, record, (column_key(source_column),))
                )
            documents.append(Document(record.line, _text(path, record, columns[0]), source))
    elif column or source_column:
        raise ConfigError(f"{path} is read as plain text; only JSONL, CSV and Parquet have columns")
    else:
        rows = read_text(path, encoding).split("\n")
        used = [index for index, row in enumerate(rows) if row.strip()] or [0]
        documents = [Document(used[0] + 1, "\n".join(rows[used[0] : used[-1] + 1]), None)]

    filled = [document for document in documents if document.text.strip()]
    if not filled:
        raise ConfigError(f"{path} holds no text")
    if len(filled) < len(documents):
        console.print(f"Skipped {len(documents) - len(filled)} row(s) with no text.")
    return filled


def _find_column(path: Path, record: Record, columns: tuple[str, ...]) -> str:
    for column in columns:
        if column in record.fields:
            return column
    raise ConfigError(
        f"{path}, line {record.line}: no column is called {' or '.join(columns)}; there are"
        f" {reprlib.repr(list(record.fields))}. Choose with --column or --source-column."
    )


def _text(path: Path, record: Record, column: str) -> str:
    value = record.fields[column]
    if not isinstance(value, str | None):
        raise ConfigError(
            f"{path}, line {record.line}: {column!r} must be text, got {reprlib.repr(value)}"
        )
    return value or ""
