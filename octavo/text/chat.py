"""From OpenAI's messages and tools to the text of a prompt."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from octavo.engine.errors import InvalidRequestError
from octavo.engine.structured import check_nesting
from octavo.text.sandbox import Sandbox

Message = Mapping[str, Any]

# For a template that knows no tools. The tags are those of Hermes and Qwen.
_TOOL_INSTRUCTIONS = """You can call these functions:
<tools>
{}
</tools>
To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""

_MAX_ARGUMENT_VALUES = 2**17
_SANDBOX = Sandbox("chat_template")


@dataclass(frozen=True)
class ChatOptions:
    template: str | None = None  # instead of the tokenizer's
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    is_trusted: bool = field(default=True, kw_only=True)  # the template may run in this process


def render_chat(pretrained: Any, messages: Sequence[Message], options: ChatOptions) -> str:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequestError("messages", "must be a list of at least one message")
    if options.template is None and not pretrained.chat_template:
        raise InvalidRequestError(
            "messages", "cannot be used: this model has no chat template; give a chat_template"
        )
    continues, tools = options.continue_final_message, options.tools or None
    template = pretrained.get_chat_template(options.template, tools)
    plain = [_normalised(message, template) for message in messages]
    _parse_arguments(plain)
    for message in plain:
        check_nesting("messages", message)
    if "tools" not in template:
        plain, tools = _with_tools_as_text(plain, tools), None
    arguments = {
        "add_generation_prompt": options.add_generation_prompt and not continues,
        "continue_final_message": continues,
        "tools": tools,
        **(options.template_kwargs or {}),
    }
    if options.template is not None and not options.is_trusted:
        job = {"chat_template": template, "conversations": [plain]}
        return _SANDBOX.run(pretrained.special_tokens_map | arguments | job)
    try:
        text: str = pretrained.apply_chat_template(
            plain, chat_template=template, tokenize=False, **arguments
        )
    except Exception as error:  # a template may raise anything
        problem = f"were refused by the chat template: {str(error)[:500]}"
        raise InvalidRequestError("messages", problem) from None
    return text


def _normalised(message: Message, template: str) -> dict[str, Any]:
    """Templates expect text where OpenAI allows parts."""
    if not isinstance(message, Mapping) or "role" not in message:
        raise InvalidRequestError("messages", "must each have a role and content")
    plain = {key: value for key, value in message.items() if value not in (None, [])}
    content = message.get("content")
    if content is None and message["role"] == "assistant":  # it may have called a tool instead
        content = ""
    if not isinstance(content, str | list):
        raise InvalidRequestError("messages", "must each have a role and content")
    plain["content"] = content if isinstance(content, str) else "\n".join(map(_text, content))
    if message["role"] == "developer" and "developer" not in template:
        plain["role"] = "system"
    if "tool_calls" in plain:
        try:
            plain["tool_calls"] = list(map(_copy_of_call, plain["tool_calls"]))
        except (AttributeError, KeyError, TypeError):
            raise InvalidRequestError("messages", "have a tool call without a function") from None
    if "length 9" in template:  # Mistral's refuses any other call id
        for owner in [plain, *plain.get("tool_calls", ())]:
            owner |= {key: str(owner[key])[-9:] for key in owner.keys() & {"id", "tool_call_id"}}
    return plain


def _text(part: Any) -> str:
    if not isinstance(part, Mapping) or not isinstance(text := part.get("text"), str):
        raise InvalidRequestError("messages", "may hold only text parts")
    return text


def _copy_of_call(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    return {**call, "function": {"name": call["function"]["name"], "arguments": arguments}}


def _parse_arguments(messages: list[dict[str, Any]]) -> None:
    """Templates expect objects where OpenAI has JSON text."""
    calls = (call["function"] for message in messages for call in message.get("tool_calls", ()))
    unparsed = [call for call in calls if isinstance(call["arguments"], str)]
    num_values = sum(call["arguments"].count(mark) for call in unparsed for mark in ",[{")
    if num_values > _MAX_ARGUMENT_VALUES:  # parsing them would stall other requests
        problem = f"have tool calls with over {_MAX_ARGUMENT_VALUES:,} commas and brackets"
        raise InvalidRequestError("messages", problem)
    for call in unparsed:
        with suppress(ValueError, RecursionError):  # an earlier reply may have been cut off
            call["arguments"] = json.loads(call["arguments"])


def _with_tools_as_text(messages: list[dict[str, Any]], tools: Any) -> list[dict[str, Any]]:
    """Some templates refuse a system message, or two turns in a row by one role."""
    turns: list[dict[str, Any]] = []
    follows_result = False
    for message in messages:
        calls = (_dump(call["function"]) for call in message.pop("tool_calls", ()))
        parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
        text, is_result = "\n".join(filter(None, parts)), message["role"] == "tool"
        if is_result:
            message["role"], text = "user", f"<tool_response>\n{text}\n</tool_response>"
        if follows_result and message["role"] == "user":
            turns[-1]["content"] += f"\n{text}"
        else:
            turns.append(message | {"content": text})
        follows_result = is_result
    if tools:
        instructions = _TOOL_INSTRUCTIONS.format("\n".join(map(_dump, tools)))
        turns[0]["content"] = f"{instructions}\n\n{turns[0]['content']}"
    return turns


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
