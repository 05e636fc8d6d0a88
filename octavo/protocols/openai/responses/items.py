"""The items of a response's input, as the messages of a chat."""

import json
from itertools import groupby
from operator import itemgetter
from typing import Any

from octavo.engine.errors import InvalidRequestError
from octavo.protocols.http.formats import Json
from octavo.protocols.openai.responses.tools import flat_name
from octavo.protocols.openai.translated import joined_text, unsupported

_ROLES = ("user", "assistant", "system", "developer")
_ITEMS = {
    "message": f"content, and one of the roles {', '.join(_ROLES)}",
    "reasoning": "content or a summary",
    "function_call": "a call_id, a name and arguments",
    "function_call_output": "a call_id and output",
    "custom_tool_call": "a call_id, a name and input",
    "custom_tool_call_output": "a call_id and output",
    "additional_tools": "tools",
}
_PARTS = dict.fromkeys(
    ("input_text", "output_text", "reasoning_text", "summary_text", "text"), "text"
)


def as_messages(items: list[Json]) -> list[Json]:
    """Neighbouring reasoning, text and calls are one turn of the assistant."""
    singles = [each for item in items for each in _as_message({"type": "message"} | item)]
    _check_results(singles)
    messages: list[Json] = []
    for role, group in groupby(singles, key=itemgetter("role")):
        neighbours = list(group)
        messages += [_merged(neighbours)] if role == "assistant" else neighbours
    return messages


def _check_results(messages: list[Json]) -> None:
    call_ids: set[str] = set()
    for message in messages:
        call_ids.update(call["id"] for call in message.get("tool_calls", ()))
        if message["role"] == "tool" and message["tool_call_id"] not in call_ids:
            problem = f"has the output of {message['tool_call_id']!r:.80}, but no such call"
            raise InvalidRequestError("input", problem)


def _as_message(item: Json) -> list[Json]:
    """One, or none."""
    match item:
        case {"type": "message", "role": str(role), "content": content} if role in _ROLES:
            return [{"role": role, "content": joined_text(content, _text_of_part)}]
        case {"type": "reasoning"}:  # another server's may be only encrypted
            text = joined_text(item.get("content") or item.get("summary") or "", _text_of_part)
            return [{"role": "assistant", "reasoning": text}] if text else []
        case {"type": "function_call", "call_id": str(), "name": str(), "arguments": str(given)}:
            return [_call(item, given)]
        case {"type": "custom_tool_call", "call_id": str(), "name": str(), "input": str(given)}:
            return [_call(item, json.dumps({"input": given}))]
        case {
            "type": "function_call_output" | "custom_tool_call_output",
            "call_id": str(call_id),
            "output": output,
        }:
            text = joined_text(output, _text_of_part)
            return [{"role": "tool", "tool_call_id": call_id, "content": text}]
        case {"type": "additional_tools", "tools": list()}:
            return []
    raise unsupported("input", item, _ITEMS)


def _call(item: Json, arguments: str) -> Json:
    function = {"name": flat_name(item), "arguments": arguments}
    call = {"id": item["call_id"], "type": "function", "function": function}
    return {"role": "assistant", "tool_calls": [call]}


def _merged(parts: list[Json]) -> Json:
    turn: Json = {"role": "assistant"}
    for key in ("reasoning", "content"):
        turn[key] = "\n".join(part[key] for part in parts if part.get(key)) or None
    turn["tool_calls"] = [call for part in parts for call in part.get("tool_calls", ())]
    return turn


def _text_of_part(part: Any) -> str:
    match part:
        case {"type": str(kind), "text": str(text)} if kind in _PARTS:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
    raise unsupported("input", part, _PARTS)
