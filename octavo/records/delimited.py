"""CSV and TSV as people save them: with title rows, and commas, semicolons, tabs or bars."""

import csv
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator
from itertools import islice, pairwise
from typing import Any, NamedTuple

from octavo.engine.errors import ConfigError
from octavo.records.files import File
from octavo.records.record import Record, column_key, encoding_problem

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # csv needs one, so this is a character that text does not have
_MAX_TITLE_LINES = 20


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    is_padded: bool  # a space follows each delimiter; otherwise spaces are text


class _Row(NamedTuple):
    lines: list[str]  # a quoted cell may span several
    cells: list[str]
    problem: str | None = None


def delimited_records(
    file: File, columns: Collection[str], encoding: str | None
) -> Iterator[Record]:
    """The header is the first row that has one of `columns`. Every cell stays text."""
    csv.field_size_limit(2**31 - 1)  # a cell may hold a whole book
    first_lines = list(islice(file.lines(encoding), _MAX_TITLE_LINES))
    header = _find_header(file, first_lines, columns)
    names = _distinct(header.names)

    def body() -> Iterator[str]:
        return islice(file.lines(encoding), header.line, None)

    is_unquoted = header.delimiter == "\t" and _quotes_are_text(body, len(names))
    rows = _rows(
        body(),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=header.is_padded,
    )
    line = header.line + 1
    for row in rows:
        text = "".join(row.lines)
        problem = _cell_count_problem(row.cells, len(names)) or row.problem
        problem = problem or encoding_problem(text)
        if problem:
            yield Record(line, _fields(row.cells, header, names), problem, text.rstrip("\n"))
        elif _has_text(row.cells):
            yield Record(line, _fields(row.cells, header, names))
        line += len(row.lines)


def _has_text(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _cell_count_problem(cells: list[str], num_columns: int) -> str | None:
    if not _has_text(cells[num_columns:]):
        return None
    return f"not valid CSV: {len(cells)} cells under {num_columns} columns; use quotes"


def _fields(cells: list[str], header: _Header, names: list[str]) -> dict[str, Any]:
    """Missing cells are empty. An empty cell in a column without a heading is left out."""
    padded = cells + [""] * (len(names) - len(cells))
    fields = {}
    for heading, name, cell in zip(header.names, names, padded, strict=False):
        if cell or heading.strip():
            fields[name] = cell
    return fields


def _rows(source: Iterator[str], **dialect: Any) -> Iterator[_Row]:
    """A stray quote costs only its own line: those that it swallowed are parsed again."""
    consumed: list[str] = []  # by the row that is being parsed
    retry: deque[str] = deque()

    def feed() -> Iterator[str]:
        while True:
            line = retry.popleft() if retry else next(source, "")
            if not line:
                return
            consumed.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(feed(), strict=True, **dialect):
                yield _Row(consumed.copy(), cells)
                consumed.clear()
            return
        except csv.Error as error:
            bad_line, *swallowed = consumed
            consumed.clear()
            retry.extendleft(reversed(swallowed))
            lenient_cells = next(csv.reader([bad_line.rstrip("\n")], **dialect))
            yield _Row([bad_line], lenient_cells, f"not valid CSV: {error}")


def _quotes_are_text(read_lines: Callable[[], Iterator[str]], num_columns: int) -> bool:
    """Spreadsheets quote cells in TSV, and most other programs do not.

    Quotes are text if every line is a whole row as it stands, and would not be with quoting.
    """
    for line in read_lines():
        if line.strip() and line.count("\t") != num_columns - 1:
            return False
    reader = csv.reader(read_lines(), delimiter="\t", strict=True)
    try:
        num_rows = sum(1 for _ in reader)
    except csv.Error:
        return True
    return num_rows < reader.line_num


def _find_header(file: File, lines: list[str], columns: Collection[str]) -> _Header:
    candidates = [
        _as_header(number, line, columns) for number, line in enumerate(lines, 1) if line.strip()
    ]
    for header, following in pairwise([*candidates, None]):
        if header is None or _is_title(header, following):
            continue
        where = f"{file}, line {header.line}"
        keys = [column_key(name) for name in header.names]
        for key in columns:
            if keys.count(key) > 1:
                raise ConfigError(f"{where}: two columns are called {key!r}")
        problem = encoding_problem(lines[header.line - 1])
        if problem:
            raise ConfigError(f"{where}: {problem}")
        return header
    raise ConfigError(
        f"{file} has no header row with a column called {' or '.join(columns)}. Name another with"
        " --column."
    )


def _is_title(candidate: _Header, following: _Header | None) -> bool:
    """A title may happen to be a column's name. Then the real header follows it."""
    return len(candidate.names) == 1 and following is not None and len(following.names) > 1


def _as_header(number: int, line: str, columns: Collection[str]) -> _Header | None:
    for delimiter in _DELIMITERS:
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if not any(column_key(name) in columns for name in names):
            continue
        if len(names) == 1:  # nothing tells the delimiter, and nothing needs splitting
            delimiter = _NO_DELIMITER
        outside_quotes = re.sub('"[^"]*"', "_", line)
        return _Header(number, names, delimiter, is_padded=f"{delimiter} " in outside_quotes)
    return None


def _distinct(names: list[str]) -> list[str]:
    """A column whose name is empty or taken is called by its position."""
    distinct = []
    for index, name in enumerate(names):
        is_usable = name.strip() and name not in names[:index]
        distinct.append(name if is_usable else f"column_{index + 1}")
    return distinct
