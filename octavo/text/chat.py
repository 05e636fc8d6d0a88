"""From OpenAI's messages and tools to the text of a prompt."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from os.path import commonprefix
from pathlib import Path
from typing import Any

from octavo.engine.errors import InvalidRequestError
from octavo.engine.structured import check_nesting
from octavo.text.parsers import harmony
from octavo.text.sandbox import Sandbox
from octavo.text.tool_prompts import TemplateInput, Tool, with_late_system_messages, with_tools

Message = Mapping[str, Any]

_JINJA = re.compile(r"\{[{%]")
_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".json", ".txt")
_DEVELOPER_ROLE = re.compile("['\"]developer['\"]")
_MAX_ARGUMENT_VALUES = 2**17
_MISTRAL_ID_LENGTH = 9
_SANDBOX = Sandbox("octavo.text.template_job:render", param="chat_template")


@dataclass(frozen=True)
class ChatOptions:
    template: str | os.PathLike[str] | None = None  # instead of the tokenizer's
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    is_trusted: bool = field(default=True, kw_only=True)  # may be a file, and needs no sandbox


def read_template(given: str | os.PathLike[str]) -> str:
    """`given` is Jinja, or the path of a file with it. Never pass what a client has sent."""
    if isinstance(given, str) and _JINJA.search(given):
        return given
    try:
        return Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        problem = f"is neither Jinja nor a readable file: {error}"
        raise InvalidRequestError("chat_template", problem) from None


def render_chat(pretrained: Any, messages: Sequence[Message], options: ChatOptions) -> str:
    """`pretrained` is transformers' tokenizer."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequestError("messages", "must be a list of at least one message")
    tools = _checked_tools((options.template_kwargs or {}).get("tools", options.tools))
    template = _choose_template(pretrained, options, tools)
    conversation = [_normalised(message, template) for message in messages]
    _parse_arguments(conversation)
    for message in conversation:
        check_nesting("messages", message)
    render = partial(_render, pretrained, template, options)
    conversation = with_late_system_messages(conversation, render)
    return render(with_tools(conversation, tools, render))


def last_turn(pretrained: Any, messages: Sequence[Message], options: ChatOptions, text: str) -> str:
    """What the prompt `text` has of the reply: the generation prompt, or the continued message."""
    if options.continue_final_message:
        messages = messages[:-1]
    options = replace(options, add_generation_prompt=False, continue_final_message=False)
    try:
        earlier = render_chat(pretrained, messages, options)
    except InvalidRequestError:  # there is nothing before it, or nothing that stands alone
        return text
    if not text.startswith(earlier):  # `commonprefix` loops over characters, in Python
        earlier = commonprefix([earlier, text])  # noqa: RUF071
    return text[len(earlier) :]


def _checked_tools(given: Any) -> list[Tool] | None:
    """As in transformers, a Python function stands for its schema."""
    if not given:
        return None
    if not isinstance(given, list | tuple):
        raise InvalidRequestError("tools", "must be a list")
    tools = [_schema_of(tool) if callable(tool) else tool for tool in given]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise InvalidRequestError("tools", "must each be an object")
    return tools


def _schema_of(function: Callable[..., Any]) -> Any:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # it has classes of its own for a missing docstring or annotation
        raise InvalidRequestError("tools", f"has a function without a schema: {error}") from None


def _choose_template(pretrained: Any, options: ChatOptions, tools: list[Tool] | None) -> str:
    own = pretrained.chat_template  # several are a dict by name
    given = options.template
    if given is None and not own:
        raise InvalidRequestError(
            "messages", "cannot be used: this model has no chat template; give a chat_template"
        )
    if given is None or (isinstance(own, dict) and given in own):
        return str(pretrained.get_chat_template(given, tools))
    if options.is_trusted:
        return read_template(given)
    if not _JINJA.search(str(given)) and str(given).endswith(_TEMPLATE_SUFFIXES):
        raise InvalidRequestError("chat_template", "must be Jinja; a request cannot name a file")
    return str(given)


def _render(pretrained: Any, template: str, options: ChatOptions, chat: TemplateInput) -> str:
    continues = options.continue_final_message
    arguments = {
        "add_generation_prompt": options.add_generation_prompt and not continues,
        "continue_final_message": continues,
        **(options.template_kwargs or {}),
        "tools": chat.tools,
    }
    if options.template is not None and not options.is_trusted:
        job = {"chat_template": template, "conversations": [chat.messages]}
        return _SANDBOX.run(pretrained.special_tokens_map | arguments | job)
    try:
        text: str = pretrained.apply_chat_template(
            chat.messages, chat_template=template, tokenize=False, **arguments
        )
    except Exception as error:  # a template may raise anything
        problem = f"cannot be rendered by the chat template: {str(error)[:500]}"
        raise InvalidRequestError("messages", problem) from None
    return text


def _normalised(message: Message, template: str) -> dict[str, Any]:
    """A copy in the form that this template expects."""
    if not isinstance(message, Mapping) or "role" not in message:
        raise InvalidRequestError("messages", "must each have a role and content")
    copy = {key: value for key, value in message.items() if value not in (None, [])}
    copy["content"] = _content_as_text(message)
    if message["role"] == "developer" and not _DEVELOPER_ROLE.search(template):
        copy["role"] = "system"
    _share_reasoning(copy, template)
    if "tool_calls" in copy:
        try:
            copy["tool_calls"] = [_copy_of_call(call) for call in copy["tool_calls"]]
        except (AttributeError, KeyError, TypeError):
            raise InvalidRequestError("messages", "have a tool call without a function") from None
    if f"length {_MISTRAL_ID_LENGTH}" in template:  # Mistral's refuses call ids of other lengths
        _shorten_call_ids(copy)
    return copy


def _share_reasoning(message: dict[str, Any], template: str) -> None:
    """Clients and templates each know it by one of several names."""
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    if not reasoning:
        return
    if not isinstance(reasoning, str):
        raise InvalidRequestError("messages", "must have their reasoning as text")
    message["reasoning"] = message["reasoning_content"] = reasoning
    if "message.thinking" not in template:
        return
    message.setdefault("thinking", reasoning)
    if "tool_calls" in message and message["content"] and harmony.CHANNEL in template:
        # gpt-oss's writes either as analysis, and refuses both.
        message["thinking"] = f"{reasoning}\n{message['content']}"
        message["content"] = ""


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
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        raise InvalidRequestError("messages", f"may hold only text parts, and not {kind!r:.40}")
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
