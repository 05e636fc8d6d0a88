"""Finds tool calls in a reply as it is written. How the text is cut into pieces never matters.

Hermes and Qwen write `<tool_call>{"name": ..., "arguments": {...}}</tool_call>` anywhere. Llama
starts with `{"name": ..., "parameters": {...}}`, perhaps after `<|python_tag|>`. Granite writes a
JSON list of calls, after `<|tool_call|>`.
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

OPENERS = ("<tool_call>", "<|python_tag|>", "<|tool_call|>")
_TAGS = (*OPENERS, "</tool_call>")
_ANY_TAG = "|".join(map(re.escape, _TAGS))
# What may stand before a call: whitespace and tags, and between two calls also separators.
_PREFIX = re.compile(rf"(?:\s|{_ANY_TAG})*")
_PREFIX_AFTER_CALL = re.compile(rf"(?:[\s;,\]]|{_ANY_TAG})*")
_OPENING = re.compile(r"\[\s*\{?|\{")  # of a call, or of a list of them
# A call up to the opening brace of its arguments. From there on it can be streamed.
_CALL_HEADER = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]*)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


@dataclass
class CallPart:
    index: int
    name: str | None  # only in a call's first part
    arguments: str


class _Nesting:
    """The depth of braces in JSON text, from just after an object's opening brace."""

    def __init__(self) -> None:
        self.depth = 1
        self._in_string = False
        self._is_escaped = False

    def push(self, character: str) -> None:
        if self._is_escaped:
            self._is_escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._is_escaped = character == "\\"
        elif character == "{":
            self.depth += 1
        elif character == "}":
            self.depth -= 1


class ToolCallParser:
    """A state machine over characters. Whatever is not a call of a known function is content."""

    def __init__(self, names: Collection[str], *, needs_tag: bool = False) -> None:
        """With `needs_tag`, a bare JSON object is content even at the start of the reply."""
        self.num_calls = 0
        self._names = names
        self._needs_tag = needs_tag
        self._state: Callable[[str], None] = self._in_text
        self._nesting = _Nesting()
        self._follows_call = False
        self._follows_text = False
        # Held back until it is known whether they belong to a call.
        self._prefix = ""
        self._object = ""
        # What the next `push` returns.
        self._content = ""
        self._parts: list[CallPart] = []

    def push(self, text: str, is_last: bool) -> tuple[str, list[CallPart]]:
        """The new content, and the new parts of calls."""
        for character in text:
            self._state(character)
        if is_last:
            self._release()
        content = self._content
        parts = self._parts
        self._content = ""
        self._parts = []
        return content, parts

    def _in_text(self, character: str) -> None:
        rest = self._without_prefix(self._prefix + character)
        is_opening = _OPENING.fullmatch(rest) and self._may_start_call()
        if is_opening and character == "{":
            self._state = self._in_object
            self._nesting = _Nesting()
            self._object = character
        elif is_opening or any(tag.startswith(rest) for tag in _TAGS):
            self._prefix += character
        elif character == "<":  # what was held is no tag, but one may start here
            self._release()
            self._prefix = character
        else:
            self._prefix += character
            self._release()

    def _in_object(self, character: str) -> None:
        self._object += character
        self._nesting.push(character)
        header = _CALL_HEADER.fullmatch(self._object) if character == "{" else None
        if header and header[1] in self._names:
            self._begin_call(header[1], character)
            self._state = self._in_arguments
        elif self._nesting.depth == 0:
            self._state = self._in_text
            call = self._parse_whole_call()
            if call is None:
                self._release()
            else:
                self._begin_call(*call)

    def _in_arguments(self, character: str) -> None:
        self._nesting.push(character)
        if not self._parts:
            self._parts.append(CallPart(self.num_calls - 1, None, ""))
        self._parts[-1].arguments += character
        if self._nesting.depth == 1:
            self._state = self._after_arguments

    def _after_arguments(self, character: str) -> None:
        self._nesting.push(character)
        if self._nesting.depth == 0:
            self._state = self._in_text

    def _may_start_call(self) -> bool:
        if any(opener in self._prefix for opener in OPENERS):
            return True
        return not self._follows_text and not self._needs_tag

    def _parse_whole_call(self) -> tuple[str, str] | None:
        """The name and arguments of a call whose key order kept it from being streamed."""
        try:
            call = json.loads(self._object)
        except (ValueError, RecursionError):
            return None
        name = call.get("name")
        if not isinstance(name, str) or name not in self._names:
            return None
        arguments = call.get("arguments", call.get("parameters", {}))
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments)
        return name, arguments

    def _begin_call(self, name: str, arguments: str) -> None:
        self._parts.append(CallPart(self.num_calls, name, arguments))
        self.num_calls += 1
        self._prefix = ""
        self._object = ""
        self._follows_call = True
        self._follows_text = False

    def _release(self) -> None:
        """What was held back is content, except for the tags and separators that end a call."""
        prefix = self._without_prefix(self._prefix) if self._follows_call else self._prefix
        self._content += prefix + self._object
        self._prefix = ""
        self._object = ""
        self._follows_call = False
        self._follows_text = True

    def _without_prefix(self, text: str) -> str:
        pattern = _PREFIX_AFTER_CALL if self._follows_call else _PREFIX
        return pattern.sub("", text, count=1)
