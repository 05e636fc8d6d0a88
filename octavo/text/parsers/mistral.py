"""`[TOOL_CALLS]` and a JSON list; from tokenizer version 11, `[TOOL_CALLS]name[ARGS]{...}`."""

import re

from octavo.text.parsers.events import ToolCall
from octavo.text.parsers.hermes import read_json_calls
from octavo.text.parsers.tool_calls import CallFormat, Schemas, checked_call, decode_json, skip

_NAMED = re.compile(r"([\w.:-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?")


def _read(text: str, start: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    start = skip(r"(?:\[TOOL_CALLS\])?\s*", text, start)
    named = _NAMED.match(text, start)
    if named is None:
        return read_json_calls(text, start, schemas)
    _, end = decode_json(text, named.end())
    return [checked_call(named[1], text[named.end() : end], schemas)], end


MISTRAL = CallFormat(
    ("[TOOL_CALLS]",),
    _read,
    markers=("[ARGS]", "[CALL_ID]"),
    allows_bare=True,
    id_prefix="",  # its templates take nine letters or digits, and nothing else
    id_length=9,
)
