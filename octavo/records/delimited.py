"""CSV and TSV as people save them: with title rows, and commas, semicolons, tabs or bars.

In `.csv`, quotes enclose a cell, as in RFC 4180. In `.tsv` they are text, and a line is a row,
unless the header itself is quoted. No row changes how another is read.
"""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice, pairwise
from typing import Any, NamedTuple

from octavo.engine.errors import ConfigError
from octavo.records.files import File
from octavo.records.record import Record, column_key, distinct_names, encoding_problem

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # csv needs one, so this is a character that text does not have
_MAX_TITLE_LINES = 20
_OPENING_QUOTE = re.compile('(^|\t) *"')
_ADVICE = "If a spreadsheet added the quotes, rename the file to .csv."
_QUOTE_NOTE = f"a cell starts with a quote, which in a .tsv file is text. {_ADVICE}"
_BROKEN_ROW = "a quoted cell seems to span lines, but in a .tsv file quotes are text"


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
    names = distinct_names(header.names)
    has_tabs = header.delimiter in ("\t", _NO_DELIMITER)
    is_header_quoted = first_lines[header.line - 1].startswith('"')
    quotes_are_text = file.suffix == ".tsv" and has_tabs and not is_header_quoted
    rows = _rows(
        islice(file.lines(encoding), header.line, None),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if quotes_are_text else csv.QUOTE_MINIMAL,
        skipinitialspace=header.is_padded,
    )
    # Octavo 0.1.0 read quotes in these files differently; see `Record.was_read_otherwise`.
    may_differ = quotes_are_text or header.delimiter == "\t"
    follows_quote = False
    line = header.line + 1
    for row in rows:
        text = "".join(row.lines)
        problem = _cell_count_problem(row.cells, len(names), quotes_are_text) or row.problem
        problem = problem or encoding_problem(text)
        has_quote = may_differ and bool(_OPENING_QUOTE.search(text))
        follows_quote |= has_quote
        if quotes_are_text and follows_quote and _is_piece_of_a_row(row.cells, len(names)):
            raise ConfigError(f"{file}, line {line}: {_BROKEN_ROW}. {_ADVICE}")
        if problem or _has_text(row.cells):
            yield Record(
                line,
                _fields(row.cells, header, names),
                problem,
                text.rstrip("\n") if problem else None,
                note=_QUOTE_NOTE if has_quote and quotes_are_text else None,
                was_read_otherwise=follows_quote,
            )
        line += len(row.lines)


def _has_text(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _is_piece_of_a_row(cells: list[str], num_columns: int) -> bool:
    """It lacks cells, and a quote is open where it starts or ends."""
    if not 0 < len(cells) < num_columns:
        return False
    first = cells[0]
    last = cells[-1]
    closes_a_quote = first.endswith('"') and first.count('"') % 2 == 1
    opens_a_quote = last.startswith('"') and last.count('"') % 2 == 1
    return closes_a_quote or opens_a_quote


def _cell_count_problem(cells: list[str], num_columns: int, quotes_are_text: bool) -> str | None:
    if not _has_text(cells[num_columns:]):
        return None
    count = f"{len(cells)} cells under {num_columns} columns"
    return f"not valid TSV: {count}" if quotes_are_text else f"not valid CSV: {count}; use quotes"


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
