"""CSV and TSV as people save them: with title rows, and commas, semicolons, tabs or bars."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any, NamedTuple

from octavo.engine.errors import ConfigError
from octavo.records.files import File
from octavo.records.record import Record, column_key, encoding_problem

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_MAX_TITLE_LINES = 20


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    padded: bool  # a space follows each delimiter; otherwise spaces are text


def delimited_records(
    file: File, columns: Collection[str], encoding: str | None
) -> Iterator[Record]:
    """The header is the first row that has one of `columns`. Every cell stays text."""
    csv.field_size_limit(2**31 - 1)  # a cell may hold a whole book
    header = _find_header(file, list(islice(file.lines(encoding), _MAX_TITLE_LINES)), columns)
    names = _distinct(header.names)

    def body() -> Iterator[str]:
        return islice(file.lines(encoding), header.line, None)

    unquoted = header.delimiter == "\t" and _quotes_are_text(body(), body(), len(names))
    rows = _rows(
        body(),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=header.padded,
    )
    line = header.line + 1
    for lines, cells, problem in rows:
        if any(map(str.strip, cells[len(names) :])):
            problem = f"not valid CSV: {len(cells)} cells under {len(names)} columns; use quotes"
        problem = problem or encoding_problem("".join(lines))
        if problem or any(map(str.strip, cells)):
            cells += [""] * (len(names) - len(cells))
            named = zip(header.names, names, cells, strict=False)
            fields = {name: cell for given, name, cell in named if given.strip() or cell}
            yield Record(line, fields, problem, "".join(lines).rstrip("\n") if problem else None)
        line += len(lines)


def _rows(
    source: Iterator[str], **dialect: Any
) -> Iterator[tuple[list[str], list[str], str | None]]:
    """Each row's lines, cells and problem. A stray quote costs its own line and no other."""
    taken: list[str] = []
    again: deque[str] = deque()

    def feed() -> Iterator[str]:
        while line := (again.popleft() if again else next(source, "")):
            taken.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(feed(), strict=True, **dialect):
                yield taken, cells, None
                taken.clear()
            return
        except csv.Error as error:
            again.extendleft(reversed(taken[1:]))
            guess = next(csv.reader([taken[0].rstrip("\n")], **dialect))
            yield taken[:1], guess, f"not valid CSV: {error}"
            taken.clear()


def _quotes_are_text(lines: Iterator[str], lines_again: Iterator[str], num_columns: int) -> bool:
    """Spreadsheets quote cells in TSV, and most other programs do not."""
    if any(line.count("\t") != num_columns - 1 for line in lines if line.strip()):
        return False
    rows = csv.reader(lines_again, delimiter="\t", strict=True)
    try:
        return sum(1 for _ in rows) < rows.line_num
    except csv.Error:
        return True


def _find_header(file: File, lines: list[str], columns: Collection[str]) -> _Header:
    headers = [_as_header(n, line, columns) for n, line in enumerate(lines, 1) if line.strip()]
    for header, following in zip(headers, [*headers[1:], None], strict=False):
        # A title may happen to be a column's name.
        if header is None or (len(header.names) == 1 and following and len(following.names) > 1):
            continue
        keys = list(map(column_key, header.names))
        if repeated := [key for key in columns if keys.count(key) > 1]:
            raise ConfigError(f"{file}, line {header.line}: two columns are called {repeated[0]!r}")
        if problem := encoding_problem(lines[header.line - 1]):
            raise ConfigError(f"{file}, line {header.line}: {problem}")
        return header
    raise ConfigError(
        f"{file} has no header row with a column called {' or '.join(columns)}. Name another with"
        " --column."
    )


def _as_header(number: int, line: str, columns: Collection[str]) -> _Header | None:
    for delimiter in _DELIMITERS:
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if any(column_key(name) in columns for name in names):
            # With one column nothing tells the delimiter, and nothing needs splitting.
            used = delimiter if len(names) > 1 else _NO_DELIMITER
            return _Header(number, names, used, padded=f"{used} " in re.sub('"[^"]*"', "_", line))
    return None


def _distinct(names: list[str]) -> list[str]:
    """A column whose name is empty or taken is called by its place."""
    return [
        name if name.strip() and name not in names[:index] else f"column_{index + 1}"
        for index, name in enumerate(names)
    ]
