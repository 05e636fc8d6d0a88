"""Settings from cells, which may be text, or floats that stand for integers."""

import json
import re
import reprlib
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from octavo.calls.pooling_outputs import PoolingParams
from octavo.engine.config import unknown_option_message
from octavo.engine.errors import InvalidRequestError
from octavo.engine.sampling_params import SamplingParams
from octavo.text.chat import ChatOptions

SETTINGS = tuple(field.name for field in fields(SamplingParams))

_VALIDATORS = {name: TypeAdapter(hint) for name, hint in get_type_hints(SamplingParams).items()}
POOLING_SETTINGS = ("use_activation", "dimensions", "truncate_prompt_tokens", "truncation_side")
_POOLING_VALIDATORS = {
    name: TypeAdapter(hint) for name, hint in get_type_hints(PoolingParams).items()
}
_SWITCH = TypeAdapter(bool)
_OBJECT = TypeAdapter(dict[str, Any])
_COLLECTIONS = ("logit_bias", "stop_token_ids", "structured_outputs")
_PHRASES = ("stop", "bad_words")  # a cell holds one phrase, or a JSON list of them
_JSON_LIST_OF_STRINGS = re.compile(r'\[\s*("|\]$)')
_DECIMAL_COMMA = re.compile(r"\s*-?(0,\d+|\d+,\d\d?)\s*")  # never a thousands separator


def sampling_params(settings: Mapping[str, Any]) -> SamplingParams:
    params = SamplingParams(**{name: _typed(name, value) for name, value in settings.items()})
    for name in ("return_logits", "return_prompt_logits"):
        if getattr(params, name):
            raise InvalidRequestError(name, "is not supported in a batch")
    return params


def pooling_params(settings: Mapping[str, Any]) -> PoolingParams:
    """Other keys than `POOLING_SETTINGS` are left out."""
    names = settings.keys() & POOLING_SETTINGS
    return PoolingParams(**{n: _validated(n, _POOLING_VALIDATORS[n], settings[n]) for n in names})


def chat_options(row: Mapping[str, Any], expects_reply: bool = True) -> ChatOptions:
    def switch(name: str, default: bool) -> Any:
        return _validated(name, _SWITCH, row.get(name, default))

    template_kwargs = from_json("chat_template_kwargs", row.get("chat_template_kwargs", {}))
    return ChatOptions(
        add_generation_prompt=switch("add_generation_prompt", expects_reply),
        continue_final_message=switch("continue_final_message", False),
        template_kwargs=_validated("chat_template_kwargs", _OBJECT, template_kwargs),
        tools=from_json("tools", row.get("tools")) or None,
    )


def from_json(column: str, value: Any) -> Any:
    """In CSV, a list or a mapping is written as JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise InvalidRequestError(column, f"must be JSON, got {reprlib.repr(value)}") from None


def _typed(name: str, value: Any) -> Any:
    if name not in _VALIDATORS:
        problem = f"is wrong: {unknown_option_message(name, SETTINGS)}"
        raise InvalidRequestError("sampling_params", problem)
    if isinstance(value, str):
        value = _from_text(name, value)
    if name == "logit_bias" and isinstance(value, dict):  # Parquet gives each row every key
        value = {token: bias for token, bias in value.items() if bias is not None}
    return _validated(name, _VALIDATORS[name], value)


def _validated(name: str, validator: TypeAdapter[Any], value: Any) -> Any:
    stripped = value.strip() if isinstance(value, str) else value
    try:
        return validator.validate_python(stripped)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Input ")
        raise InvalidRequestError(name, f"{problem}, got {reprlib.repr(value)}") from None


def _from_text(name: str, text: str) -> Any:
    """Undo how a spreadsheet writes a setting. Numbers stay text, for pydantic to convert."""
    if name in _PHRASES:
        return from_json(name, text) if _JSON_LIST_OF_STRINGS.match(text) else [text]
    if name in _COLLECTIONS:
        return from_json(name, text)
    if _DECIMAL_COMMA.fullmatch(text):
        return text.replace(",", ".")
    return text
