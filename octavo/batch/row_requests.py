"""A row request is the part of a row that an engine needs, as JSON: its prompt, settings and key.

The row's other columns stay in the driver.
"""

import json
import math
from collections.abc import Mapping
from decimal import Decimal
from hashlib import blake2b
from typing import Any

from octavo.batch.config import StageConfig
from octavo.batch.results import Json
from octavo.batch.settings import SETTINGS
from octavo.engine.errors import InvalidRequestError
from octavo.records.record import column_key

ID_COLUMNS = ("custom_id", "id")
PROMPT_COLUMNS = ("prompt", "messages", "prompt_token_ids")
OPENAI_COLUMNS = ("custom_id", "method", "url", "body")
_OPTION_COLUMNS = ("continuation", "decoder_prompt_token_ids", "sampling_params", *SETTINGS)
KNOWN_COLUMNS = frozenset((*ID_COLUMNS, *PROMPT_COLUMNS, *_OPTION_COLUMNS))


def canonical_name(name: str) -> str:
    """The columns that Octavo reads are found whatever their case. Others keep their spelling."""
    key = column_key(name)
    return key if key in KNOWN_COLUMNS else name


def canonical(fields: Mapping[str, Any]) -> Json:
    """With canonical names, unless two columns would then have the same."""
    renamed = {canonical_name(name): value for name, value in fields.items()}
    return renamed if len(renamed) == len(fields) else dict(fields)


def is_openai(fields: Mapping[str, Any]) -> bool:
    return isinstance(fields.get("body"), dict) and ("url" in fields or "custom_id" in fields)


def given_id(fields: Mapping[str, Any]) -> Any:
    for name in ID_COLUMNS:
        if _is_set(fields.get(name)):
            return fields[name]
    return None


def row_key(row_id: Any, seed: int | None) -> str:
    """Names the row's requests, and seeds them unless the row has a seed of its own."""
    text = f"{seed or 0}/{row_id}".encode(errors="surrogatepass")
    return blake2b(text, digest_size=16).hexdigest()


def native_request(fields: Mapping[str, Any], key: str, config: StageConfig) -> str:
    """The prompt comes first, so that sorting requests puts shared prefixes side by side."""
    if config.column is None:
        prompt = _prompt_from_known_columns(fields)
    else:
        prompt = _prompt_from_column(fields, config.column)
    return _dump(prompt | _set_columns(fields, _OPTION_COLUMNS) | {"key": key})


def openai_request(fields: Mapping[str, Any], key: str, config: StageConfig) -> str:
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
    return _dump({"body": prompt | body, "url": fields.get("url"), "key": key})


def _prompt_from_column(fields: Mapping[str, Any], column: str) -> Json:
    key = column_key(column)
    matches = [value for name, value in fields.items() if column_key(name) == key]
    if not matches or not _is_set(matches[0]):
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


def _set_columns(fields: Mapping[str, Any], names: tuple[str, ...]) -> Json:
    return {name: fields[name] for name in names if _is_set(fields.get(name))}


def _is_set(value: Any) -> bool:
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
