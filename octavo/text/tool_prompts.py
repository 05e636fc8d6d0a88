"""Puts tools, calls, results and instructions into a chat in a form that its template reads.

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

_SYSTEM_ROLES = ("system", "developer")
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
_FIRST_CALL = {**_PROBE_CALL, "id": "b" * 9, "function": {"name": "a", "arguments": {"a": "b"}}}
_PARALLEL_HISTORY: Messages = [
    _PROBE_HISTORY[0],
    {"role": "assistant", "content": "", "tool_calls": [_FIRST_CALL, _PROBE_CALL]},
]


class TemplateInput(NamedTuple):
    """What a template is given."""

    messages: Messages
    tools: Sequence[Tool] | None = None


Render = Callable[[TemplateInput], str]


def with_tools(messages: Messages, tools: Sequence[Tool] | None, render: Render) -> TemplateInput:
    """`render` raises `InvalidRequestError` if the template refuses a chat."""
    if tools and not all(map(_has_description, tools)):
        is_accepted = _shows(render, TemplateInput(_PROBE_HISTORY[:1], tools))
        tools = tools if is_accepted else [_described(tool) for tool in tools]

    messages = _with_readable_history(messages, tools, render)
    if not tools:
        return TemplateInput(messages)

    probe = [_changed(tools[0], name=_PROBE)]
    # A refusal here is of the messages themselves, so it goes to the caller.
    if _PROBE in render(TemplateInput(messages, probe)):
        return TemplateInput(messages, tools)
    for form in (_in_system_field, _in_first_turn, _in_last_turn):
        if _shows(render, form(messages, probe), _PROBE):
            return form(messages, tools)
    return TemplateInput(messages, tools)  # this template does not even show the messages


def with_late_system_messages(messages: Messages, render: Render) -> Messages:
    """Agents send several. If the template refuses or drops later ones, they join the first."""
    late = next((each for each in messages[1:] if each["role"] in _SYSTEM_ROLES), None)
    if late is None:
        return messages
    probed = [each | {"content": _PROBE} if each is late else each for each in messages]
    if _shows(render, TemplateInput(probed), _PROBE):
        return messages
    system = [each for each in messages if each["role"] in _SYSTEM_ROLES]
    joined = system[0] | {"content": "\n\n".join(each["content"] for each in system)}
    return [joined, *(each for each in messages if each["role"] not in _SYSTEM_ROLES)]


def _with_readable_history(
    messages: Messages, tools: Sequence[Tool] | None, render: Render
) -> Messages:
    """Earlier calls and their results, in a form that the template does not drop."""
    needed = []
    if any("tool_calls" in message for message in messages):
        needed.append(_PROBE)
    if any(message["role"] == "tool" for message in messages):
        needed.append(_PROBE_RESULT)
    if needed and not _shows(render, TemplateInput(_PROBE_HISTORY, tools), *needed):
        messages = _history_as_text(messages)
    has_parallel = any(len(message.get("tool_calls", ())) > 1 for message in messages)
    if has_parallel and not _shows(render, TemplateInput(_PARALLEL_HISTORY, tools), _PROBE):
        messages = _one_call_per_turn(messages)
    return messages


def _shows(render: Render, chat: TemplateInput, *probes: str) -> bool:
    try:
        text = render(chat)
    except InvalidRequestError:
        return False
    return all(probe in text for probe in probes)


def _function_of(tool: Tool) -> Tool:
    function = tool.get("function")
    return function if isinstance(function, Mapping) else tool


def _changed(tool: Tool, **fields: str) -> Tool:
    function = _function_of(tool)
    return {**tool, **fields} if function is tool else {**tool, "function": {**function, **fields}}


def _has_description(tool: Tool) -> bool:
    return "description" in _function_of(tool)


def _described(tool: Tool) -> Tool:
    return tool if _has_description(tool) else _changed(tool, description="")


def _one_call_per_turn(messages: Messages) -> Messages:
    """Each call of a turn moves in front of its result, which is found by id or in order."""
    turns: Messages = []
    waiting: dict[Any, dict[str, Any]] = {}  # the calls that are still to be written
    for message in messages:
        if message["role"] == "tool" and waiting:
            own_id = str(message.get("tool_call_id"))
            turns.append(waiting.pop(own_id if own_id in waiting else next(iter(waiting))))
        elif message["role"] != "tool":
            turns += waiting.values()
            waiting = _turns_by_call(message)
        if not message.get("tool_calls"):
            turns.append(message)
    return [*turns, *waiting.values()]


def _turns_by_call(message: dict[str, Any]) -> dict[Any, dict[str, Any]]:
    """The first keeps the turn's text and reasoning."""
    turns: dict[Any, dict[str, Any]] = {}
    for index, call in enumerate(message.get("tool_calls", ())):
        rest = {"role": message["role"], "content": ""} if index else message
        call_id = str(call.get("id"))
        turns[index if call_id in turns else call_id] = rest | {"tool_calls": [call]}
    return turns


def _in_system_field(messages: Messages, tools: Sequence[Tool]) -> TemplateInput:
    """As Phi-4-mini reads them."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    return TemplateInput([messages[0] | {"tools": _dump(tools)}, *messages[1:]])


def _in_first_turn(messages: Messages, tools: Sequence[Tool]) -> TemplateInput:
    """Not in a turn of their own, since some templates refuse a system message."""
    return _as_instructions(messages, tools, 0)


def _in_last_turn(messages: Messages, tools: Sequence[Tool]) -> TemplateInput:
    """For a template that drops the first."""
    return _as_instructions(messages, tools, -1)


def _as_instructions(messages: Messages, tools: Sequence[Tool], index: int) -> TemplateInput:
    turns = _history_as_text(messages)  # so that earlier calls follow the instructions too
    instructions = _INSTRUCTIONS.format("\n".join(map(_dump, tools)))
    turns[index]["content"] = f"{instructions}\n\n{turns[index]['content']}"
    return TemplateInput(turns)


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
