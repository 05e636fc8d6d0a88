import json
from pathlib import Path


def write_rows(path, rows):
    """A row that is a string is written as it is."""
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    Path(path).write_text("".join(f"{line}\n" for line in lines))
    return path


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
