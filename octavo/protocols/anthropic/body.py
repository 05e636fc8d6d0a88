"""The body of a message, and the chat that it stands for."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from octavo.calls.prompts import RequestBuilder
from octavo.engine.errors import InvalidRequestError
from octavo.protocols.anthropic.turns import Blocks, Turn, as_messages, system_message
from octavo.protocols.http.fields import NOT_BOOLEAN, Integer, Many, Number, example
from octavo.protocols.http.formats import Json
from octavo.protocols.http.origin import as_name
from octavo.protocols.openai.chat_schemas import Effort
from octavo.protocols.openai.translated import TranslatedBody, unsupported

_HELLO = [{"role": "user", "content": "Hello!"}]
_KEEP_THINKING = {"type": "clear_thinking_20251015", "keep": "all"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(BaseModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Integer | None = None
    display: str | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(BaseModel):
    format: OutputFormat | None = None
    effort: Effort | None = None


class CountTokensBody(TranslatedBody):
    model_config = ConfigDict(json_schema_extra=example(messages=_HELLO))
    own_names: ClassVar = {
        "continue_final_message": "messages",
        "include_reasoning": "thinking.display",
        "parallel_tool_calls": "tool_choice",
        "reasoning_effort": "output_config.effort",
        "response_format": "output_config.format",
        "stop": "stop_sequences",
        "thinking_token_budget": "thinking.budget_tokens",
    }
    refused: ClassVar = {
        "container": (),
        "context_management": ({}, {"edits": []}, {"edits": [_KEEP_THINKING]}),
        "mcp_servers": ([],),
        "output_format": (),
    }

    messages: Many[Turn]
    system: Blocks | None = None
    tools: Many[dict[str, Any]] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    cache_control: dict[str, Any] | None = None  # every prefix is cached anyway

    def count(self, builder: RequestBuilder) -> Json:
        chat = self.as_chat()
        prompt = chat.chat_prompt(chat.messages, builder, must_fit=False)
        return {"input_tokens": len(prompt["prompt_token_ids"])}

    def _chat_fields(self) -> Json:
        messages = system_message(self.system or []) + as_messages(self.messages)
        is_continued = bool(messages) and messages[-1]["role"] == "assistant"
        if is_continued and not (messages[-1]["content"] or messages[-1]["tool_calls"]):
            messages.pop()
            is_continued = False
        return {
            "messages": messages,
            "continue_final_message": is_continued or None,
            "tools": list(map(_as_function, self.tools or ())),
            **self._tool_fields(),
            **self._thinking_fields(),
            **self._output_fields(),
        }

    def _tool_fields(self) -> Json:
        choice = self.tool_choice
        if choice is None:
            return {}
        if choice.type == "tool" and choice.name is None:
            raise InvalidRequestError("tool_choice", "needs a name")
        return {
            "tool_choice": _CHOICES.get(choice.type) or {"function": {"name": choice.name}},
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }

    def _thinking_fields(self) -> Json:
        thinking = self.thinking
        if thinking is None:
            return {}
        return {
            "chat_template_kwargs": {"enable_thinking": thinking.type != "disabled"},
            "thinking_token_budget": thinking.budget_tokens,
            "include_reasoning": thinking.display != "omitted",
        }

    def _output_fields(self) -> Json:
        config = self.output_config or OutputConfig()
        fields: Json = {"reasoning_effort": config.effort}
        if config.format is not None:
            schema = {"schema": config.format.schema_}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        return fields


class MessagesBody(CountTokensBody):
    model_config = ConfigDict(json_schema_extra=example(messages=_HELLO, max_tokens=32))

    max_tokens: Annotated[int, Field(ge=0), NOT_BOOLEAN]
    stop_sequences: Many[str] | None = None
    temperature: Number | None = None
    top_p: Number | None = None
    top_k: Integer | None = None
    stream: bool | None = None
    metadata: dict[str, Any] | None = None

    def _chat_fields(self) -> Json:
        same = ("max_tokens", "temperature", "top_p", "top_k", "stream")
        own = {name: getattr(self, name) for name in same}
        return super()._chat_fields() | own | {"stop": self.stop_sequences}

    def _user(self) -> str | None:
        return as_name((self.metadata or {}).get("user_id")) or self.user


def _as_function(tool: Json) -> Json:
    match {**tool, "type": tool.get("type") or "custom"}:
        case {"type": "custom", "name": str(name), "input_schema": dict(schema)}:
            shown = {key: tool.get(key) for key in ("description", "defer_loading")}
            return {"function": {"name": name, "parameters": schema, **shown}}
        case other:
            raise unsupported("tools", other, {"custom": "a name and an input_schema"})
