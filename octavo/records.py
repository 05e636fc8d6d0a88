"""Reads users' files of texts: JSON Lines, JSON, CSV, Parquet and plain text."""

import csv
import io
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from octavo.engine.errors import ConfigError

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20


class Record(NamedTuple):
    line: int  # from 1; in Parquet and JSON arrays, the row
    fields: dict[str, Any]  # by `column_key`. A line of plain text is the field "text".


def column_key(name: str) -> str:
    return name.strip().casefold()


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def read_records(path: Path, columns: Collection[str], encoding: str | None) -> Iterator[Record]:
    """Blank lines are skipped. The header of a CSV file is the first row with one of `columns`."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _parquet_records(path)
    lines = io.StringIO(read_text(path, encoding))
    if suffix in (".csv", ".tsv"):
        return _csv_records(path, lines, columns)
    if is_table(path):
        return _json_records(path, lines)
    return (Record(n, {"text": s.rstrip("\n")}) for n, s in enumerate(lines, 1) if s.strip())


def read_text(path: Path, encoding: str | None) -> str:
    """Without a byte order mark, and with "\\n" for every kind of line end."""
    try:
        content = path.read_bytes()
        text = content.decode(encoding or json.detect_encoding(content))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except LookupError:
        raise ConfigError(f"no encoding is called {encoding!r}") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{path}, line {line}: this is not {error.encoding} text. If it is text, name its"
            " encoding, as in --encoding cp1252."
        ) from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _json_records(path: Path, lines: IO[str]) -> Iterator[Record]:
    content = lines.read()
    is_array = content.lstrip().startswith("[")
    pieces = [(1, content)] if is_array else enumerate(content.split("\n"), 1)
    for line, piece in pieces:
        if not piece.strip():
            continue
        try:
            value = json.loads(piece)
        except json.JSONDecodeError as error:
            raise ConfigError(
                f"{path}, line {line + error.lineno - 1}: not valid JSON: {error.msg}. Each line"
                " must hold one object, or the file one array."
            ) from None
        for number, item in enumerate(value, 1) if is_array else [(line, value)]:
            yield _record(number, item if isinstance(item, dict) else {"text": item})


def _csv_records(path: Path, lines: IO[str], columns: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)  # a cell may hold a whole book
    content = lines.readlines()
    header_line, header, delimiter = _find_header(path, content, columns)
    body = content[header_line:]
    unquoted = delimiter == "\t" and _quotes_are_text(body, len(header))
    rows = csv.reader(
        body,
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=f"{delimiter} " in content[header_line - 1],  # otherwise spaces are text
        strict=True,
    )
    line = header_line + 1
    try:
        for cells in rows:
            if any(map(str.strip, cells[len(header) :])):
                raise csv.Error(f"{len(cells)} cells under {len(header)} columns; quote the text")
            if any(map(str.strip, cells)):
                cells += [""] * (len(header) - len(cells))
                yield _record(line, dict(zip(header, cells, strict=False)))
            line = header_line + rows.line_num + 1
    except csv.Error as error:
        raise ConfigError(f"{path}, line {line}: not valid CSV: {error}") from None


def _quotes_are_text(body: list[str], num_columns: int) -> bool:
    """Spreadsheets quote cells in TSV, and most other programs do not."""
    if any(line.count("\t") != num_columns - 1 for line in body if line.strip()):
        return False
    try:
        return len(list(csv.reader(body, delimiter="\t", strict=True))) < len(body)
    except csv.Error:
        return True


def _find_header(
    path: Path, lines: list[str], columns: Collection[str]
) -> tuple[int, list[str], str]:
    """Looks past any title rows. Returns the header's line, its names and its delimiter."""
    top = [(n, line) for n, line in enumerate(lines[:_MAX_TITLE_LINES], 1) if line.strip()]
    headers = [_as_header(line, columns) for _, line in top]
    for (line, _), header, following in zip(top, headers, [*headers[1:], None], strict=False):
        # A title may happen to be a column's name.
        if header is None or (len(header[0]) == 1 and following and len(following[0]) > 1):
            continue
        keys = list(map(column_key, header[0]))
        if repeated := [key for key in columns if keys.count(key) > 1]:
            raise ConfigError(f"{path}, line {line}: two columns are called {repeated[0]!r}")
        return line, *header
    raise ConfigError(f"{path} has no header row with a column called {' or '.join(columns)}")


def _as_header(line: str, columns: Collection[str]) -> tuple[list[str], str] | None:
    for delimiter in _DELIMITERS:
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if any(column_key(name) in columns for name in names):
            # With one column nothing tells the delimiter, and nothing needs splitting.
            return names, delimiter if len(names) > 1 else "\x1f"
    return None


def _parquet_records(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            yield from (_record(number, row) for number, row in enumerate(rows, 1))
    except (OSError, pyarrow.ArrowException) as error:
        raise ConfigError(f"cannot read {path} as Parquet: {error}") from None


def _record(line: int, fields: dict[str, Any]) -> Record:
    return Record(line, {column_key(name): value for name, value in fields.items()})
