"""Joins each row to its result, and writes them as JSON Lines or Parquet."""

import base64
import json
from collections.abc import Callable, Iterable, Iterator
from datetime import date, time
from itertools import chain, islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from octavo.batch.columns import OPENAI_COLUMNS
from octavo.batch.results import RESULT_TYPES, Json, passed_name, printable
from octavo.batch.row_requests import row_key
from octavo.batch.row_store import Row

_BATCH_ROWS = 2048
_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)
_BOTH_INPUT_AND_RESULT = ("prompt_token_ids", "prompt_logprobs")


def output_row(row: Row, result: Json, kind: str) -> Json:
    """The row's id, its input columns and its result."""
    if result["error"] is not None:
        text = row.unreadable or _dump(row.fields)
        result["error"] |= {"file": printable(row.file), "line": row.line, "input": printable(text)}
    inputs = {passed_name(name, kind, row.fields): value for name, value in row.fields.items()}
    if kind == "openai":
        return _openai_row(row.id, inputs, result)
    # A row with both ids is named by its `custom_id`, but its `id` column must pass through.
    own_id = inputs.pop("id", None)
    has_both_ids = "custom_id" in inputs and own_id not in (None, "")
    return {"id": own_id if has_both_ids else row.id} | inputs | result


def _openai_row(row_id: Any, inputs: Json, result: Json) -> Json:
    row = {"id": f"batch_req_{row_key(row_id, 0)}", "custom_id": row_id} | result
    for name, value in inputs.items():
        if name == "id":
            row["input_id"] = value
        elif name not in OPENAI_COLUMNS:
            row[name] = value
    return row


def write_jsonl(stream: IO[bytes], rows: Iterable[Json]) -> None:
    for row in rows:
        stream.write(f"{_dump(row)}\n".encode())


def write_parquet(stream: IO[bytes], rows: Iterable[Json], schema: pa.Schema) -> None:
    with pq.ParquetWriter(stream, schema, compression="zstd") as writer:
        for batch in _batches(rows):
            columns = [_array(batch, field) for field in schema]
            writer.write_batch(pa.record_batch(columns, schema))


def parquet_schema(
    read_rows: Callable[[], Iterable[Json]], kind: str, stored: dict[str, pa.DataType]
) -> pa.Schema:
    """Columns keep their `stored` types, or get one that all their values fit, or become text."""
    fixed = stored | RESULT_TYPES[kind]
    types: dict[str, pa.DataType] = {}
    for batch in _batches(read_rows()):
        names = dict.fromkeys(chain.from_iterable(batch))  # in order of appearance
        for name in names:
            if name in fixed:
                types[name] = fixed[name]
            else:
                values = [row.get(name) for row in batch]
                types[name] = _widened(types.get(name, pa.null()), values)
    # Widening is not always exact: a large integer does not fit a float.
    for batch in _batches(read_rows()):
        for name in types.keys() - RESULT_TYPES[kind].keys():
            if not _fits(batch, pa.field(name, types[name])):
                types[name] = pa.string()
    return pa.schema(types)


def _widened(data_type: pa.DataType, values: list[Any]) -> pa.DataType:
    """A type that holds both `data_type` and `values`. Arrow can only unify whole schemas."""
    try:
        schemas = [pa.schema({"": data_type}), pa.schema({"": pa.array(values).type})]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except _CONVERSION_ERRORS:
        return pa.string()


def _fits(batch: list[Json], field: pa.Field) -> bool:
    if pa.types.is_floating(field.type) and any(type(row.get(field.name)) is bool for row in batch):
        return False  # Arrow would make it 1.0
    try:
        table = pa.table({"": _array(batch, field)})
        # Parquet lacks some of Arrow's types, such as an empty struct.
        pq.write_table(table.slice(0, 0), pa.MockOutputStream())
    except _CONVERSION_ERRORS:
        return False
    return True


def _array(batch: list[Json], field: pa.Field) -> pa.Array:
    if field.name in _BOTH_INPUT_AND_RESULT and pa.types.is_list(field.type):
        values = [_result_list(row, field.name) for row in batch]
    elif field.type in (pa.string(), pa.json_()):
        values = [_as_text(row.get(field.name)) for row in batch]
    else:
        values = [row.get(field.name) for row in batch]
    return pa.array(values, field.type)


def _result_list(row: Json, name: str) -> Any:
    """None where the column still has the row's input, which may be of any type.

    For a row that failed, `error` repeats that input.
    """
    value = row.get(name)
    return value if isinstance(value, list) and not row["error"] else None


def _as_text(value: Any) -> str | None:
    if value is None:
        return None
    return printable(value) if isinstance(value, str) else _dump(value)


def _batches(rows: Iterable[Json]) -> Iterator[list[Json]]:
    rows = iter(rows)
    while batch := list(islice(rows, _BATCH_ROWS)):
        yield batch


def _dump(value: Any) -> str:
    """Strict JSON in ASCII: some readers also split lines at U+2028."""
    try:
        return json.dumps(value, default=_as_string, allow_nan=False)
    except ValueError:  # NaN and the infinities become null
        lenient = json.dumps(value, default=_as_string)
        return json.dumps(json.loads(lenient, parse_constant=lambda _: None))


def _as_string(value: Any) -> str:
    """For the Parquet types that JSON lacks."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)
