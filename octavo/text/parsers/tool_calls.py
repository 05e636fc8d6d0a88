"""What the formats of tool calls have in common. Whatever is no call of a known tool is content."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from octavo.engine.structured import check_nesting
from octavo.text.parsers.events import Content, Event, ToolCall

Schemas = Mapping[str, Mapping[str, Any] | None]  # of the arguments, by function name
# The calls that start at a position, and their end. Raises `ValueError` if there are none.
CallReader = Callable[[str, int, Schemas], tuple[list[ToolCall], int]]

_MOST_FAILURES = 32  # each may scan to the end, and a looping model writes thousands
BARE_CALL = re.compile(r'\s*(\[\s*)?\{\s*"')


@dataclass(frozen=True)
class CallFormat:
    openers: tuple[str, ...]
    read: CallReader
    markers: tuple[str, ...] = ()  # besides the openers, those that may be special tokens
    allows_bare: bool = False  # a reply may start with a call in JSON, without an opener
    id_prefix: str = "call_"
    id_length: int = 24  # without the prefix

    def find(self, text: str, start: int = 0) -> int | None:
        """The first opener."""
        match = re.compile("|".join(map(re.escape, self.openers))).search(text, start)
        return None if match is None else match.start()

    def split(self, text: str, schemas: Schemas, starts_bare: bool = False) -> list[Event]:
        """The calls in a finished text, and the content around them."""
        events: list[Event] = []
        done = 0
        start = 0 if starts_bare else self.find(text)
        num_failures = 0
        while start is not None and num_failures < _MOST_FAILURES:
            try:
                calls, end = self.read(text, start, schemas)
            except ValueError:
                num_failures += 1
                start = self.find(text, start + 1)
                continue
            events += [Content(text[done:start].rstrip()), *calls]
            done = skip(r"\s*", text, end)
            start = self.find(text, done)
        return [*events, Content(text[done:])]


def expect(pattern: str, text: str, start: int) -> re.Match[str]:
    match = re.compile(pattern, re.DOTALL).match(text, start)
    if match is None:
        raise ValueError(f"expected {pattern}")
    return match


def skip(pattern: str, text: str, start: int) -> int:
    return expect(pattern, text, start).end()


def decode_json(text: str, start: int = 0) -> tuple[Any, int]:
    """A value that every client can read again, and its end."""
    try:
        value, end = _DECODER.raw_decode(text, skip(r"\s*", text, start))
    except RecursionError:
        raise ValueError("nested too deeply") from None
    check_nesting("arguments", value)
    return value, end


def checked_call(name: Any, arguments: str, schemas: Schemas) -> ToolCall:
    """The arguments stay as they were written, so that no number is rounded."""
    arguments = arguments.strip()
    value, end = decode_json(arguments)
    is_known = isinstance(name, str) and name in schemas
    if not is_known or not isinstance(value, dict) or end < len(arguments):
        raise ValueError("not a call of a known function")
    return ToolCall(name, arguments)


def _finite(number: str) -> float:
    value = float(number)
    if not math.isfinite(value):
        raise ValueError("JSON has no NaN or infinity")
    return value


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
