"""Calls that are one JSON object each.

Hermes and Qwen write `<tool_call>{"name": ..., "arguments": {...}}</tool_call>` anywhere. Llama
starts with `{"name": ..., "parameters": {...}}`, perhaps after `<|python_tag|>`. Granite writes a
list of calls, after `<|tool_call|>`.
"""

import json
import re
from contextlib import suppress

from octavo.text.parsers.events import ToolCall
from octavo.text.parsers.tool_calls import (
    CallFormat,
    CallReader,
    Schemas,
    checked_call,
    decode_json,
    expect,
    skip,
)

_OPENERS = ("<tool_call>", "<|python_tag|>", "<|tool_call|>")
_UP_TO_ARGUMENTS = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"[^"]*"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)


def read_json_calls(text: str, start: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    """Objects or lists of them, one after another."""
    calls, end = _read_group(text, start, schemas)
    with suppress(ValueError):
        while True:
            more, end = _read_group(text, skip(r"[\s;,]*", text, end), schemas)
            calls += more
    return calls, end


def json_after(openers: tuple[str, ...]) -> CallReader:
    any_opener = "|".join(map(re.escape, openers))

    def read(text: str, start: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
        calls, end = read_json_calls(text, skip(rf"(?:{any_opener})?", text, start), schemas)
        return calls, skip(r"[\s;]*(?:</tool_call>)?", text, end)

    return read


def _read_group(text: str, start: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    opening = expect(r"\s*(\[?)\s*", text, start)
    call, end = _read_object(text, opening.end(), schemas)
    calls = [call]
    while opening[1]:
        separator = expect(r"\s*(?:(\])|,\s*)", text, end)
        if separator[1]:
            return calls, separator.end()
        call, end = _read_object(text, separator.end(), schemas)
        calls.append(call)
    return calls, end


def _read_object(text: str, start: int, schemas: Schemas) -> tuple[ToolCall, int]:
    expect(r"\{", text, start)
    call, end = decode_json(text, start)
    arguments = call.get("arguments", call.get("parameters", {}))
    header = _UP_TO_ARGUMENTS.match(text, start)
    if header is not None:
        _, arguments_end = decode_json(text, header.end())
        arguments = text[header.end() : arguments_end]
    elif not isinstance(arguments, str):
        arguments = json.dumps(arguments)
    return checked_call(call.get("name"), arguments, schemas), end


HERMES = CallFormat(_OPENERS, json_after(_OPENERS), markers=("</tool_call>",), allows_bare=True)
