"""Joins each row to its result, and writes them as JSON Lines or Parquet."""

import base64
import json
from collections.abc import Callable, Iterable, Iterator
from datetime import date, time
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from octavo.batch.results import RESULT_TYPES, Json, passed_name, printable
from octavo.batch.row_requests import OPENAI_COLUMNS, row_key
from octavo.batch.row_store import Row

_BATCH_ROWS = 2048
_MISFIT = (pa.ArrowException, OverflowError, TypeError, ValueError)


def output_row(row: Row, result: Json, kind: str) -> Json:
    if (error := result["error"]) is not None:
        text = row.unreadable or _dump(row.fields)
        error |= {"file": printable(row.file), "line": row.line, "input": printable(text)}
    passed = {passed_name(name, kind, row.fields): value for name, value in row.fields.items()}
    if kind != "openai":
        own_id = passed.pop("id", None)
        has_both = "custom_id" in passed and own_id not in (None, "")
        return {"id": own_id if has_both else row.id} | passed | result
    names = {"id": f"batch_req_{row_key(row.id, 0)}", "custom_id": row.id}
    others = {
        "input_id" if k == "id" else k: v for k, v in passed.items() if k not in OPENAI_COLUMNS
    }
    return names | result | others


def write_jsonl(stream: IO[bytes], rows: Iterable[Json]) -> None:
    for row in rows:
        stream.write(f"{_dump(row)}\n".encode())


def write_parquet(stream: IO[bytes], rows: Iterable[Json], schema: pa.Schema) -> None:
    with pq.ParquetWriter(stream, schema, compression="zstd") as writer:
        for batch in _batches(rows):
            writer.write_batch(pa.record_batch([_array(batch, field) for field in schema], schema))


def parquet_schema(
    read_rows: Callable[[], Iterable[Json]], kind: str, stored: dict[str, pa.DataType]
) -> pa.Schema:
    """Columns keep their `stored` types, or get one that all their values fit, or become text."""
    fixed = stored | RESULT_TYPES[kind]
    types: dict[str, pa.DataType] = {}
    for batch in _batches(read_rows()):
        for name in dict.fromkeys(name for row in batch for name in row):
            values = [row.get(name) for row in batch]
            types[name] = fixed[name] if name in fixed else _widened(types.get(name), values)
    # Widening is not always exact: a large integer does not fit a float.
    for batch in _batches(read_rows()):
        for name in types.keys() - RESULT_TYPES[kind].keys():
            if not _fits(batch, pa.field(name, types[name])):
                types[name] = pa.string()
    return pa.schema(types)


def _widened(kind: pa.DataType | None, values: list[Any]) -> pa.DataType:
    try:
        schemas = [pa.schema({"": each}) for each in (kind or pa.null(), pa.array(values).type)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except _MISFIT:
        return pa.string()


def _fits(batch: list[Json], field: pa.Field) -> bool:
    if pa.types.is_floating(field.type) and any(type(row.get(field.name)) is bool for row in batch):
        return False  # Arrow would make it 1.0
    try:
        pq.write_table(pa.table({"": _array(batch, field)}).slice(0, 0), pa.MockOutputStream())
    except _MISFIT:
        return False
    return True


def _array(batch: list[Json], field: pa.Field) -> pa.Array:
    values = [row.get(field.name) for row in batch]
    if field.name in ("prompt_token_ids", "prompt_logprobs") and pa.types.is_list(field.type):
        # A row that failed still has its input there, which `error` repeats.
        kept = (isinstance(row.get(field.name), list) and not row["error"] for row in batch)
        values = [v if keep else None for keep, v in zip(kept, values, strict=True)]
    if field.type in (pa.string(), pa.json_()):
        values = [
            v if v is None else printable(v) if isinstance(v, str) else _dump(v) for v in values
        ]
    return pa.array(values, field.type)


def _batches(rows: Iterable[Json]) -> Iterator[list[Json]]:
    rows = iter(rows)
    return iter(lambda: list(islice(rows, _BATCH_ROWS)), [])


def _dump(value: Any) -> str:
    """Strict JSON in ASCII: some readers also split lines at U+2028."""
    try:
        return json.dumps(value, default=_plain, allow_nan=False)
    except ValueError:
        lenient = json.dumps(value, default=_plain)
        return json.dumps(json.loads(lenient, parse_constant=lambda _: None))


def _plain(value: Any) -> str:
    """For the values of Parquet that JSON lacks."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)
