"""Puts tools, calls and results into a chat in a form that its template reads.

What a template reads is found by rendering it with a probe, since its source can mislead.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from octavo.engine.errors import InvalidRequestError

Tool = Mapping[str, Any]
Messages = list[dict[str, Any]]

# For a template that knows no tools. The tags are those of Hermes and Qwen.
_INSTRUCTIONS = """You can call these functions:
<tools>
{}
</tools>
To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""

_PROBE = "probe7f3a9c"
_PROBE_RESULT = "result7f3a9c"
_PROBE_ID = "a" * 9  # Mistral's templates refuse other lengths
_PROBE_FUNCTION = {"name": _PROBE, "arguments": {"a": "b"}}
_PROBE_CALL = {"id": _PROBE_ID, "type": "function", "function": _PROBE_FUNCTION}
_PROBE_HISTORY: Messages = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
    {"role": "tool", "content": _PROBE_RESULT, "tool_call_id": _PROBE_ID, "name": "a"},
]


class Chat(NamedTuple):
    """What a template is given."""

    messages: Messages
    tools: Sequence[Tool] | None = None


Render = Callable[[Chat], str]


def with_tools(messages: Messages, tools: Sequence[Tool] | None, render: Render) -> Chat:
    """`render` raises `InvalidRequestError` if the template refuses a chat."""
    needed = []
    if any("tool_calls" in message for message in messages):
        needed.append(_PROBE)
    if any(message["role"] == "tool" for message in messages):
        needed.append(_PROBE_RESULT)
    if needed and not _shows(render, Chat(_PROBE_HISTORY, tools), *needed):
        messages = _history_as_text(messages)
    if not tools:
        return Chat(messages)

    probe = [_renamed(tools[0], _PROBE)]
    if _PROBE in render(Chat(messages, probe)):  # a refusal here is of the messages themselves
        return Chat(messages, tools)
    for form in (_in_system_field, _in_first_turn, _in_last_turn):
        if _shows(render, form(messages, probe), _PROBE):
            return form(messages, tools)
    return Chat(messages, tools)  # this template does not even show the messages


def _shows(render: Render, chat: Chat, *probes: str) -> bool:
    try:
        text = render(chat)
    except InvalidRequestError:
        return False
    return all(probe in text for probe in probes)


def _renamed(tool: Tool, name: str) -> Tool:
    function = tool.get("function")
    if isinstance(function, Mapping):
        return {**tool, "function": {**function, "name": name}}
    return {**tool, "name": name}


def _in_system_field(messages: Messages, tools: Sequence[Tool]) -> Chat:
    """As Phi-4-mini reads them."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    return Chat([messages[0] | {"tools": _dump(tools)}, *messages[1:]])


def _in_first_turn(messages: Messages, tools: Sequence[Tool]) -> Chat:
    """Not in a turn of their own, since some templates refuse a system message."""
    return _as_instructions(messages, tools, 0)


def _in_last_turn(messages: Messages, tools: Sequence[Tool]) -> Chat:
    """For a template that drops the first."""
    return _as_instructions(messages, tools, -1)


def _as_instructions(messages: Messages, tools: Sequence[Tool], index: int) -> Chat:
    turns = _history_as_text(messages)  # so that earlier calls follow the instructions too
    instructions = _INSTRUCTIONS.format("\n".join(map(_dump, tools)))
    turns[index]["content"] = f"{instructions}\n\n{turns[index]['content']}"
    return Chat(turns)


def _history_as_text(messages: Messages) -> Messages:
    """A copy with calls and results written into the text.

    Some templates refuse two turns in a row by one role. So tool results join each other and the
    user's next message.
    """
    turns: Messages = []
    follows_result = False
    for message in messages:
        turn = dict(message)
        text = _text_with_calls(turn["content"], turn.pop("tool_calls", ()))
        is_result = turn["role"] == "tool"
        if is_result:
            turn["role"] = "user"
            text = f"<tool_response>\n{text}\n</tool_response>"
        if follows_result and turn["role"] == "user":
            turns[-1]["content"] += f"\n{text}"
        else:
            turns.append(turn | {"content": text})
        follows_result = is_result
    return turns


def _text_with_calls(content: str, calls: Sequence[Mapping[str, Any]]) -> str:
    parts = [content] if content else []
    for call in calls:
        parts.append(f"<tool_call>\n{_dump(call['function'])}\n</tool_call>")
    return "\n".join(parts)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
