"""What a row asks of an engine: its order, which travels as JSON. Other columns stay behind."""

import json
import math
from collections.abc import Mapping
from decimal import Decimal
from hashlib import blake2b
from typing import Any

from octavo.batch.config import StageConfig
from octavo.batch.settings import SETTINGS
from octavo.engine.errors import InvalidRequestError
from octavo.records.record import column_key

Json = dict[str, Any]

ID_COLUMNS = ("custom_id", "id")
PROMPT_COLUMNS = ("prompt", "messages", "prompt_token_ids")
OPENAI_COLUMNS = ("custom_id", "method", "url", "body")
_ORDER_COLUMNS = ("continuation", "decoder_prompt_token_ids", "sampling_params", *SETTINGS)
KNOWN_COLUMNS = frozenset((*ID_COLUMNS, *PROMPT_COLUMNS, *_ORDER_COLUMNS))


def canonical_name(name: str) -> str:
    """The columns that Octavo reads are found whatever their case. Others keep their spelling."""
    return key if (key := column_key(name)) in KNOWN_COLUMNS else name


def canonical(fields: Mapping[str, Any]) -> Json:
    renamed = {canonical_name(name): value for name, value in fields.items()}
    return renamed if len(renamed) == len(fields) else dict(fields)


def is_openai(fields: Mapping[str, Any]) -> bool:
    return isinstance(fields.get("body"), dict) and ("url" in fields or "custom_id" in fields)


def given_id(fields: Mapping[str, Any]) -> Any:
    return next((fields[name] for name in ID_COLUMNS if _is_set(fields.get(name))), None)


def row_key(row_id: Any, seed: int | None) -> str:
    """Names the row's requests, and seeds them unless the row has a seed of its own."""
    text = f"{seed or 0}/{row_id}".encode(errors="surrogatepass")
    return blake2b(text, digest_size=16).hexdigest()


def native_order(fields: Mapping[str, Any], key: str, config: StageConfig) -> str:
    """The prompt comes first, so sorting orders puts shared prefixes side by side."""
    rest = {name: fields[name] for name in _ORDER_COLUMNS if _is_set(fields.get(name))}
    return _dump(_prompt(fields, config.column) | rest | {"key": key})


def openai_order(fields: Mapping[str, Any], key: str, config: StageConfig) -> str:
    if not isinstance(body := fields.get("body"), dict):
        raise InvalidRequestError("body", "must be an object, as in the file's first row")
    if str(fields.get("method") or "POST").upper() != "POST":
        raise InvalidRequestError("method", "must be POST")
    if body.get("model") not in (None, config.name, config.name.rstrip("/").rpartition("/")[2]):
        raise InvalidRequestError(
            "model",
            f"is {body['model']!r}, but this job runs {config.name!r}. To run it all the same, name"
            " it with --served-model-name.",
        )
    prompt = {name: body[name] for name in PROMPT_COLUMNS if name in body}
    return _dump({"body": prompt | body, "url": fields.get("url"), "key": key})


def _prompt(fields: Mapping[str, Any], column: str | None) -> Json:
    if column is not None:
        wanted = column_key(column)
        value = next((v for name, v in fields.items() if column_key(name) == wanted), None)
        if not _is_set(value):
            raise InvalidRequestError(column, "is empty or missing")
        return {wanted if wanted in PROMPT_COLUMNS else "prompt": value}
    given = {name: fields[name] for name in PROMPT_COLUMNS if _is_set(fields.get(name))}
    if len(given) > 1:  # as in an earlier job's output, whose ids may be another model's
        first, second, *_ = given
        raise InvalidRequestError(second, f"and {first} are both given; choose with --column")
    if given:
        return given
    if present := [name for name in PROMPT_COLUMNS if name in fields]:
        raise InvalidRequestError(present[0], "is empty")
    raise InvalidRequestError(
        "prompt",
        f"is missing, and so are messages and prompt_token_ids; there are {list(fields)[:10]}. Name"
        " another column with --column.",
    )


def _is_set(value: Any) -> bool:
    return value not in (None, "") and not (isinstance(value, float) and math.isnan(value))


def _dump(order: Json) -> str:
    return json.dumps(order, separators=(",", ":"), default=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, bytes):  # old Parquet writers store text so
        return value.decode(errors="surrogateescape")
    raise InvalidRequestError("row", f"has a {type(value).__name__} in its prompt or settings")
