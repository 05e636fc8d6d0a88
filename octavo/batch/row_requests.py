"""A row request is the part of a row that an engine needs, as JSON: its prompt, settings and key.

The row's other columns stay in the driver.
"""

import json
import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from hashlib import blake2b
from typing import Any

from octavo.batch.columns import CHAT_COLUMNS, ID_COLUMNS, PROMPT_COLUMNS, TASK_COLUMNS
from octavo.batch.config import StageConfig
from octavo.batch.results import Json
from octavo.engine.errors import InvalidRequestError
from octavo.records.record import column_key


def is_openai(fields: Mapping[str, Any]) -> bool:
    return isinstance(fields.get("body"), dict) and ("url" in fields or "custom_id" in fields)


def given_id(fields: Mapping[str, Any]) -> Any:
    for name in ID_COLUMNS:
        if is_set(fields.get(name)):
            return fields[name]
    return None


def row_key(row_id: Any, seed: int | None) -> str:
    """Names the row's requests, and seeds them unless the row has a seed of its own."""
    text = f"{seed or 0}/{row_id}".encode(errors="surrogatepass")
    return blake2b(text, digest_size=16).hexdigest()


def prompt_of(fields: Mapping[str, Any], config: StageConfig) -> Json:
    """One of the prompt columns, with its value."""
    if config.column is None:
        return _prompt_from_known_columns(fields)
    return _prompt_from_column(fields, config.column)


def options_of(fields: Mapping[str, Any], prompt: Json, config: StageConfig) -> Json:
    """The columns that act as settings in this row."""
    names = TASK_COLUMNS[config.task]
    if is_chat(prompt, config.chat):
        names += CHAT_COLUMNS
    return _set_columns(fields, [name for name in names if name not in config.data_columns])


def is_chat(prompt: Json, text_is_chat: bool) -> bool:
    text = prompt.get("prompt")
    if isinstance(text, list):
        return any(isinstance(item, Mapping) for item in text)
    return "messages" in prompt or (text_is_chat and text is not None)


def native_request(prompt: Json, options: Json, key: str, *, from_arrow: bool) -> str:
    """The prompt comes first, so that sorting requests puts shared prefixes side by side."""
    request = prompt | options | {"key": key}
    return _dump(_for_template(request) if from_arrow else request)


def openai_request(
    fields: Mapping[str, Any], key: str, config: StageConfig, *, from_arrow: bool
) -> str:
    """From a row in OpenAI's batch format. Here, too, the prompt comes first."""
    body = fields.get("body")
    if not isinstance(body, dict):
        raise InvalidRequestError("body", "must be an object, as in the file's first row")
    method = str(fields.get("method") or "POST")
    if method.upper() != "POST":
        raise InvalidRequestError("method", "must be POST")
    _, _, short_name = config.name.rstrip("/").rpartition("/")
    if body.get("model") not in (None, config.name, short_name):
        raise InvalidRequestError(
            "model",
            f"is {body['model']!r}, but this job runs {config.name!r}. To run it all the same, name"
            " it with --served-model-name.",
        )
    prompt = {name: body[name] for name in PROMPT_COLUMNS if name in body}
    body = prompt | body
    if from_arrow:
        body = _for_template(body)
    return _dump({"body": body, "url": fields.get("url"), "key": key})


def _prompt_from_column(fields: Mapping[str, Any], column: str) -> Json:
    key = column_key(column)
    matches = [value for name, value in fields.items() if column_key(name) == key]
    if not matches or not is_set(matches[0]):
        raise InvalidRequestError(column, "is empty or missing")
    name = key if key in PROMPT_COLUMNS else "prompt"
    return {name: matches[0]}


def _prompt_from_known_columns(fields: Mapping[str, Any]) -> Json:
    given = _set_columns(fields, PROMPT_COLUMNS)
    if len(given) > 1:  # as in an earlier job's output, whose ids may be another model's
        first, second, *_ = given
        raise InvalidRequestError(second, f"and {first} are both given; choose with --column")
    if given:
        return given
    for name in PROMPT_COLUMNS:
        if name in fields:
            raise InvalidRequestError(name, "is empty")
    raise InvalidRequestError(
        "prompt",
        f"is missing, and so are messages and prompt_token_ids; there are {list(fields)[:10]}. Name"
        " another column with --column.",
    )


def _set_columns(fields: Mapping[str, Any], names: Sequence[str]) -> Json:
    return {name: fields[name] for name in names if is_set(fields.get(name))}


def _for_template(fields: Json) -> Json:
    shown = ("prompt", "messages", *CHAT_COLUMNS)
    return fields | {name: _without_filler(fields[name]) for name in shown if name in fields}


def _without_filler(value: Any) -> Any:
    """Arrow gives each row's objects the keys of all rows, as nulls. A template would show them."""
    if isinstance(value, dict):
        return {key: _without_filler(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(_without_filler, value))
    return value


def is_set(value: Any) -> bool:
    """An empty cell is null, empty text or NaN, depending on the file's format."""
    if isinstance(value, float):
        return not math.isnan(value)
    return value not in (None, "")


def _dump(request: Json) -> str:
    return json.dumps(request, separators=(",", ":"), default=_as_json_value)


def _as_json_value(value: Any) -> Any:
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, bytes):  # old Parquet writers store text as bytes
        return value.decode(errors="surrogateescape")
    raise InvalidRequestError("row", f"has a {type(value).__name__} in its prompt or settings")
