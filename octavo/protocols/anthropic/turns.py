"""Turns of content blocks, as the messages of a chat."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel

from octavo.protocols.http.fields import Many, or_text
from octavo.protocols.http.formats import Json
from octavo.protocols.openai.translated import joined_text, unsupported

Blocks = Annotated[Many[Json], or_text(lambda text: {"type": "text", "text": text})]

_BILLING = "x-anthropic-billing-header"  # it varies, and would defeat the prefix cache
_TEXT = {"text": "text"}
_OF_USER = _TEXT | {"tool_result": "a tool_use_id"}
_OF_ASSISTANT = _TEXT | {"thinking": "thinking", "tool_use": "an id, a name and input"}


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Blocks


def system_message(blocks: list[Json]) -> list[Json]:
    """One, or none."""
    texts = [_text("system", block) for block in blocks]
    text = "\n".join(text for text in texts if not text.startswith(_BILLING))
    return [{"role": "system", "content": text}] if text else []


def as_messages(turns: list[Turn]) -> list[Json]:
    translations = {"user": _of_user, "assistant": _of_assistant, "system": system_message}
    return [message for turn in turns for message in translations[turn.role](turn.content)]


def _of_user(blocks: list[Json]) -> list[Json]:
    """Results come first, since templates expect them right after their calls."""
    results = []
    texts = []
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                text = joined_text(block.get("content") or "", partial(_text, "messages"))
                results.append({"role": "tool", "tool_call_id": call_id, "content": text})
            case _:
                raise unsupported("messages", block, _OF_USER)
    if results and not texts:
        return results
    return [*results, {"role": "user", "content": "\n".join(texts)}]


def _of_assistant(blocks: list[Json]) -> list[Json]:
    thoughts = []
    texts = []
    calls = []
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(given)}:
                function = {"name": name, "arguments": given}
                calls.append({"id": call_id, "type": "function", "function": function})
            case {"type": "redacted_thinking"}:  # only its own server can read it
                pass
            case _:
                raise unsupported("messages", block, _OF_ASSISTANT)
    reasoning = "\n".join(thoughts) or None
    content = "\n".join(texts)
    return [{"role": "assistant", "content": content, "reasoning": reasoning, "tool_calls": calls}]


def _text(param: str, block: Any) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
    raise unsupported(param, block, _TEXT)
