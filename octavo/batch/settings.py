"""Sampling settings from cells, which may be text, or floats that stand for integers."""

import json
import re
import reprlib
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from octavo.engine.config import unknown_option_message
from octavo.engine.errors import InvalidRequestError
from octavo.engine.sampling_params import SamplingParams

SETTINGS = tuple(field.name for field in fields(SamplingParams))

_ADAPTERS = {name: TypeAdapter(kind) for name, kind in get_type_hints(SamplingParams).items()}
_COLLECTIONS = ("logit_bias", "stop_token_ids", "structured_outputs")
_PHRASES = ("stop", "bad_words")
_DECIMAL_COMMA = re.compile(r"\s*-?(0,\d+|\d+,\d\d?)\s*")  # never a thousands separator


def sampling_params(settings: Mapping[str, Any]) -> SamplingParams:
    params = SamplingParams(**{name: _typed(name, value) for name, value in settings.items()})
    for name in ("return_logits", "return_prompt_logits"):
        if getattr(params, name):
            raise InvalidRequestError(name, "is not supported in a batch")
    return params


def from_json(column: str, value: Any) -> Any:
    """In CSV, a list or a mapping is written as JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise InvalidRequestError(column, f"must be JSON, got {reprlib.repr(value)}") from None


def _typed(name: str, value: Any) -> Any:
    if name not in _ADAPTERS:
        raise InvalidRequestError(
            "sampling_params", f"is wrong: {unknown_option_message(name, SETTINGS)}"
        )
    if name in _PHRASES and isinstance(value, str):
        value = from_json(name, value) if re.match(r'\[\s*("|\]$)', value) else [value]
    elif name in _COLLECTIONS:
        value = from_json(name, value)
    elif isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value):
        value = value.replace(",", ".")
    if name == "logit_bias" and isinstance(value, dict):  # Parquet gives each row every key
        value = {token: bias for token, bias in value.items() if bias is not None}
    try:
        return _ADAPTERS[name].validate_python(value.strip() if isinstance(value, str) else value)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Input ")
        raise InvalidRequestError(name, f"{problem}, got {reprlib.repr(value)}") from None
