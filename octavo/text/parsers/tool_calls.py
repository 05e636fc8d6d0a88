"""Finds tool calls in a reply as it is written. How the text is cut into pieces never matters.

Hermes and Qwen write `<tool_call>{"name": ..., "arguments": {...}}</tool_call>` anywhere. Llama
starts with `{"name": ..., "parameters": {...}}`, perhaps after `<|python_tag|>`.
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

OPENERS = ("<tool_call>", "<|python_tag|>")
_TAGS = (*OPENERS, "</tool_call>")
_ANY_TAG = "|".join(map(re.escape, _TAGS))
_LEAD = re.compile(rf"(?:\s|{_ANY_TAG})*")
_LEAD_AFTER_CALL = re.compile(rf"(?:[\s;,]|{_ANY_TAG})*")
_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]*)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


@dataclass
class CallPart:
    index: int
    name: str | None  # only in a call's first part
    arguments: str


class _Nesting:
    """The depth of braces in JSON text."""

    def __init__(self) -> None:
        self.depth, self._in_string, self._escaped = 1, False, False

    def push(self, character: str) -> None:
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        else:
            self._in_string = character == '"'
            self.depth += (character == "{") - (character == "}")


class ToolCallParser:
    """What turns out to be no call of a known function is content after all."""

    def __init__(self, names: Collection[str], *, needs_tag: bool = False) -> None:
        self.num_calls = 0
        self._names = names
        self._needs_tag = needs_tag
        self._state: Callable[[str], None] = self._in_text
        self._nesting = _Nesting()
        self._lead = self._object = ""  # held back: tags and spaces, and what may be a call
        self._follows_call = self._follows_text = False
        self._content = ""
        self._parts: list[CallPart] = []

    def push(self, text: str, is_last: bool) -> tuple[str, list[CallPart]]:
        for character in text:
            self._state(character)
        if is_last:
            self._release()
        found, self._content, self._parts = (self._content, self._parts), "", []
        return found

    def _in_text(self, character: str) -> None:
        rest = self._after_lead(self._lead + character)
        is_tagged = any(opener in self._lead for opener in OPENERS)
        if rest == "{" and (is_tagged or not (self._follows_text or self._needs_tag)):
            self._state, self._nesting, self._object = self._in_object, _Nesting(), character
        elif any(tag.startswith(rest) for tag in _TAGS):
            self._lead += character
        elif character == "<":
            self._release()
            self._lead = character
        else:
            self._lead += character
            self._release()

    def _in_object(self, character: str) -> None:
        self._object += character
        self._nesting.push(character)
        if character == "{" and (head := _HEAD.fullmatch(self._object)) and head[1] in self._names:
            self._begin_call(head[1], character)
            self._state = self._in_arguments
        elif not self._nesting.depth:
            self._state = self._in_text
            if call := self._parsed():
                self._begin_call(*call)
            else:
                self._release()

    def _in_arguments(self, character: str) -> None:
        self._nesting.push(character)
        if not self._parts:
            self._parts.append(CallPart(self.num_calls - 1, None, ""))
        self._parts[-1].arguments += character
        if self._nesting.depth == 1:
            self._state = self._after_arguments

    def _after_arguments(self, character: str) -> None:
        self._nesting.push(character)
        if not self._nesting.depth:
            self._state = self._in_text

    def _parsed(self) -> tuple[str, str] | None:
        """A call whose keys came in another order, so that it could not be streamed."""
        try:
            call = json.loads(self._object)
        except (ValueError, RecursionError):
            return None
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        if not isinstance(name, str) or name not in self._names:
            return None
        return name, arguments if isinstance(arguments, str) else json.dumps(arguments)

    def _begin_call(self, name: str, arguments: str) -> None:
        self._parts.append(CallPart(self.num_calls, name, arguments))
        self.num_calls += 1
        self._lead = self._object = ""
        self._follows_call, self._follows_text = True, False

    def _release(self) -> None:
        text = (self._after_lead(self._lead) if self._follows_call else self._lead) + self._object
        self._content += text
        self._lead = self._object = ""
        self._follows_call, self._follows_text = False, True

    def _after_lead(self, text: str) -> str:
        return (_LEAD_AFTER_CALL if self._follows_call else _LEAD).sub("", text, count=1)
