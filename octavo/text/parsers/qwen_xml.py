"""`<tool_call><function=f><parameter=k>value</parameter></function></tool_call>`.

A string is written bare, so only the schema tells the text `1` from the number.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from octavo.text.parsers.events import ToolCall
from octavo.text.parsers.hermes import HERMES
from octavo.text.parsers.tool_calls import CallFormat, Schemas, checked_call, decode_json, skip

_FUNCTION = re.compile(r"(?:<tool_call>\s*)?<function=([^<>]+)>")
# A value may hold a closing tag itself, so what follows the real one counts too.
_PARAMETER = re.compile(
    r"\s*<parameter=([^<>]+)>(.*?)</parameter>(?=\s*(?:<parameter=|</function>))", re.DOTALL
)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the templates write them
_TYPE_NAMES = {
    bool: "boolean",
    dict: "object",
    float: "number",
    int: "integer",
    list: "array",
    str: "string",
    type(None): "null",
}


def _read(text: str, start: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    function = _FUNCTION.match(text, start)
    if function is None:
        return HERMES.read(text, start, schemas)

    name = function[1].strip()
    schema = schemas.get(name) or {}
    arguments = {}
    end = function.end()
    while parameter := _PARAMETER.match(text, end):
        key = parameter[1].strip()
        value = parameter[2].removeprefix("\n").removesuffix("\n")
        arguments[key] = _as_json(value, _types(_at(schema, ["properties", key]), schema))
        end = parameter.end()
    end = skip(r"\s*</function>\s*(?:</tool_call>)?", text, end)

    members = (f"{_quoted(key)}: {value}" for key, value in arguments.items())
    return [checked_call(name, "{" + ", ".join(members) + "}", schemas)], end


def _as_json(text: str, types: set[str]) -> str:
    """A string, unless it spells a value of another type that the schema allows."""
    literal = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value, end = decode_json(literal)
    except ValueError:
        return _quoted(text)
    own = _TYPE_NAMES[type(value)]
    fits = own in types or (own in ("integer", "number") and bool(types & {"integer", "number"}))
    return literal if fits and own != "string" and end == len(literal) else _quoted(text)


def _types(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """All of them if it names none, and none if there is no schema."""
    types: set[str] = set()
    pending = [schema]
    seen = set()
    while pending:
        part = pending.pop()
        if not isinstance(part, Mapping) or id(part) in seen:
            continue
        seen.add(id(part))
        types.update(map(str, _listed(part, "type")))
        constants = _listed(part, "enum") + _listed(part, "const")
        types.update(_TYPE_NAMES[type(constant)] for constant in constants)
        pending += _listed(part, "anyOf") + _listed(part, "oneOf") + _listed(part, "allOf")
        pending += [_at(root, str(path).split("/")[1:]) for path in _listed(part, "$ref")]
    return types if types or schema is None else set(_TYPE_NAMES.values())


def _listed(schema: Mapping[str, Any], key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]


def _at(schema: Any, path: list[str]) -> Any:
    for key in path:
        schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


QWEN_XML = CallFormat(("<tool_call>", "<function="), _read, markers=("</tool_call>",))
