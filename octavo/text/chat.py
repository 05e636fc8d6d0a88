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
_MISTRAL_ID_LENGTH = 9
_SANDBOX = Sandbox("octavo.text.template_job:render", param="chat_template")


@dataclass(frozen=True)
class ChatOptions:
    template: str | None = None  # instead of the tokenizer's
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    is_trusted: bool = field(default=True, kw_only=True)  # the template may run in this process


def render_chat(pretrained: Any, messages: Sequence[Message], options: ChatOptions) -> str:
    """`pretrained` is transformers' tokenizer."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequestError("messages", "must be a list of at least one message")
    if options.template is None and not pretrained.chat_template:
        raise InvalidRequestError(
            "messages", "cannot be used: this model has no chat template; give a chat_template"
        )
    tools = options.tools or None
    template = pretrained.get_chat_template(options.template, tools)

    conversation = [_normalised(message, template) for message in messages]
    _parse_arguments(conversation)
    for message in conversation:
        check_nesting("messages", message)
    if "tools" not in template:
        conversation = _with_tools_as_text(conversation, tools)
        tools = None

    continues = options.continue_final_message
    arguments = {
        "add_generation_prompt": options.add_generation_prompt and not continues,
        "continue_final_message": continues,
        "tools": tools,
        **(options.template_kwargs or {}),
    }
    if options.template is not None and not options.is_trusted:
        job = {"chat_template": template, "conversations": [conversation]}
        return _SANDBOX.run(pretrained.special_tokens_map | arguments | job)
    try:
        text: str = pretrained.apply_chat_template(
            conversation, chat_template=template, tokenize=False, **arguments
        )
    except Exception as error:  # a template may raise anything
        problem = f"were refused by the chat template: {str(error)[:500]}"
        raise InvalidRequestError("messages", problem) from None
    return text


def _normalised(message: Message, template: str) -> dict[str, Any]:
    """A copy in the form that this template expects."""
    if not isinstance(message, Mapping) or "role" not in message:
        raise InvalidRequestError("messages", "must each have a role and content")
    copy = {key: value for key, value in message.items() if value not in (None, [])}
    copy["content"] = _content_as_text(message)
    if message["role"] == "developer" and "developer" not in template:
        copy["role"] = "system"
    if "tool_calls" in copy:
        try:
            copy["tool_calls"] = [_copy_of_call(call) for call in copy["tool_calls"]]
        except (AttributeError, KeyError, TypeError):
            raise InvalidRequestError("messages", "have a tool call without a function") from None
    if f"length {_MISTRAL_ID_LENGTH}" in template:  # Mistral's refuses call ids of other lengths
        _shorten_call_ids(copy)
    return copy


def _content_as_text(message: Message) -> str:
    """Templates expect text where OpenAI allows a list of parts."""
    content = message.get("content")
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "\n".join(_text_of_part(part) for part in content)
    if content is None and message["role"] == "assistant":  # it may have called a tool instead
        return ""
    raise InvalidRequestError("messages", "must each have a role and content")


def _text_of_part(part: Any) -> str:
    text = part.get("text") if isinstance(part, Mapping) else None
    if not isinstance(text, str):
        raise InvalidRequestError("messages", "may hold only text parts")
    return text


def _copy_of_call(call: Mapping[str, Any]) -> dict[str, Any]:
    function = call["function"]
    arguments = function.get("arguments") or {}
    return {**call, "function": {"name": function["name"], "arguments": arguments}}


def _shorten_call_ids(message: dict[str, Any]) -> None:
    for item in [message, *message.get("tool_calls", ())]:
        for key in ("id", "tool_call_id"):
            if key in item:
                item[key] = str(item[key])[-_MISTRAL_ID_LENGTH:]


def _parse_arguments(messages: list[dict[str, Any]]) -> None:
    """Templates expect a call's arguments as an object, where OpenAI has JSON text."""
    unparsed = []
    num_values = 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            arguments = call["function"]["arguments"]
            if isinstance(arguments, str):
                unparsed.append(call["function"])
                num_values += sum(arguments.count(mark) for mark in ",[{")
    if num_values > _MAX_ARGUMENT_VALUES:  # parsing them would stall other requests
        problem = f"have tool calls with over {_MAX_ARGUMENT_VALUES:,} commas and brackets"
        raise InvalidRequestError("messages", problem)
    for function in unparsed:
        with suppress(ValueError, RecursionError):  # an earlier reply may have been cut off
            function["arguments"] = json.loads(function["arguments"])


def _with_tools_as_text(messages: list[dict[str, Any]], tools: Any) -> list[dict[str, Any]]:
    """Write tools, calls and results into the messages' text, for a template that ignores them.

    Some templates refuse a system message, or two turns in a row by one role. So the instructions
    join the first turn, and tool results join each other and the user's next message.
    """
    turns: list[dict[str, Any]] = []
    follows_result = False
    for message in messages:
        text = _text_with_calls(message["content"], message.pop("tool_calls", ()))
        is_result = message["role"] == "tool"
        if is_result:
            message["role"] = "user"
            text = f"<tool_response>\n{text}\n</tool_response>"
        if follows_result and message["role"] == "user":
            turns[-1]["content"] += f"\n{text}"
        else:
            turns.append(message | {"content": text})
        follows_result = is_result
    if tools:
        definitions = "\n".join(_dump(tool) for tool in tools)
        instructions = _TOOL_INSTRUCTIONS.format(definitions)
        turns[0]["content"] = f"{instructions}\n\n{turns[0]['content']}"
    return turns


def _text_with_calls(content: str, calls: Sequence[Mapping[str, Any]]) -> str:
    parts = [content] if content else []
    for call in calls:
        parts.append(f"<tool_call>\n{_dump(call['function'])}\n</tool_call>")
    return "\n".join(parts)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
