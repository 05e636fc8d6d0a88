"""One row of a file."""

import re
from typing import Any, NamedTuple

# `File.lines` turns bad bytes into these surrogates. A NUL suggests UTF-16 that was read as UTF-8.
_UNDECODED = re.compile("[\0\udc80-\udcff]")


class Record(NamedTuple):
    line: int  # from 1; in Parquet and JSON arrays, the row
    fields: dict[str, Any]
    problem: str | None = None  # why the row could not be read; `fields` are then a guess
    text: str | None = None  # of a row with a problem
    note: str | None = None  # how it was read, if its author may have meant something else
    # Octavo 0.1.0 may have read this row differently, so a result that it saved cannot be reused.
    was_read_otherwise: bool = False


def column_key(name: str) -> str:
    """The form in which column names are compared: `Max Tokens` is `max_tokens`."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def distinct_names(names: list[str]) -> list[str]:
    """A column whose name is empty or taken is called by its position."""
    distinct = []
    for index, name in enumerate(names):
        is_usable = name.strip() and name not in names[:index]
        if not is_usable:
            name = f"column_{index + 1}"
            while name in names:
                name += "_"
        distinct.append(name)
    return distinct


def encoding_problem(text: str) -> str | None:
    if not _UNDECODED.search(text):
        return None
    return "this is not utf-8 text, or holds a NUL. Name its encoding, as in --encoding cp1252."
