"""Calls in a format that a `response_template` describes, through transformers' parser."""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from octavo.text.parsers.events import ToolCall
from octavo.text.parsers.tool_calls import CallFormat, Schemas, checked_call

_QUOTE = '<|"|>'
# For checkpoints of Gemma 4 that come without a template.
GEMMA4_CALLS = {
    "open_pattern": r"<\|tool_call>call:(?P<name>[\w.:-]+)",
    "close": "<tool_call|>",
    "content": "json",
    "content_args": {"string_delims": [[_QUOTE, _QUOTE]], "unquoted_keys": True},
    "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
}
_LITERAL_START = re.compile(r"(?:(?:\\\W|[^\\.^$*+?{}()\[\]|])(?![*?{]))*")


def templated_format(field: Mapping[str, Any]) -> CallFormat | None:
    """`field` is a template's `tool_calls`. None unless its calls start with a fixed text."""
    given = field.get("open") or _fixed_start(field.get("open_pattern", ""))
    openers = (given,) if isinstance(given, str) else tuple(given)
    closer = field.get("close")
    if not all(openers):
        return None
    template = {"start_anchor": "\0", "fields": {"tool_calls": field}}
    read = partial(_read, template, closer if isinstance(closer, str) else None)
    return CallFormat(openers, read, markers=(json.dumps(field).replace('\\"', '"'),))


def _fixed_start(pattern: str) -> str:
    match = _LITERAL_START.match(pattern.removeprefix(r"\s*"))
    return re.sub(r"\\(\W)", r"\1", match[0]) if match else ""


def _read(
    template: dict[str, Any], closer: str | None, text: str, start: int, schemas: Schemas
) -> tuple[list[ToolCall], int]:
    from transformers.utils.chat_parsing import parse_response

    end = len(text) if closer is None else text.index(closer, start) + len(closer)
    tools = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
    try:
        found = parse_response(text[start:end], template, prefix="", tools=tools)["tool_calls"]
        functions = [call["function"] for call in (found if isinstance(found, list) else [found])]
        pairs = [(each["name"], json.dumps(each["arguments"])) for each in functions]
    except Exception as error:  # a template's parsers may raise anything
        raise ValueError(error) from None
    return [checked_call(name, arguments, schemas) for name, arguments in pairs], end
