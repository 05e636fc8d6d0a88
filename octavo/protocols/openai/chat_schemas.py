"""The body of a chat."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from octavo.calls.chat import Chat
from octavo.calls.prompts import RequestBuilder
from octavo.calls.sizes import check_call_size
from octavo.calls.tools import Toolbox
from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError
from octavo.engine.request import Request
from octavo.protocols.http.fields import NOT_BOOLEAN, Body, Integer, Many, example
from octavo.protocols.openai.schemas import GenerationBody
from octavo.protocols.openai.tools import MAX_TOOLS, Tool, ToolChoice, toolbox_for
from octavo.text.chat import ChatOptions

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ChatMessage(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: str
    content: str | Many[dict[str, Any]] | None = None


class ChatFields(Body):
    """What shapes a chat's prompt, besides its messages."""

    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    tools: Many[Tool] | None = Field(default=None, max_length=MAX_TOOLS)
    reasoning_effort: Effort | None = None

    def chat_options(self) -> ChatOptions:
        template_kwargs: dict[str, Any] = {}
        if self.reasoning_effort is not None:
            template_kwargs["reasoning_effort"] = self.reasoning_effort
            template_kwargs["enable_thinking"] = self.reasoning_effort != "none"
        return ChatOptions(
            template=self.chat_template,
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=bool(self.continue_final_message),
            template_kwargs=template_kwargs | (self.chat_template_kwargs or {}),
            tools=[tool.definition() for tool in self.tools or ()],
            is_trusted=False,
        )

    def chat_prompt(
        self, messages: list[ChatMessage], builder: RequestBuilder, must_fit: bool
    ) -> dict[str, Any]:
        return builder.chat_prompt(list(map(dict, messages)), self.chat_options(), must_fit)


class ChatBody(GenerationBody, ChatFields):
    model_config = ConfigDict(
        json_schema_extra=example(messages=[{"role": "user", "content": "Hello!"}], max_tokens=32)
    )

    messages: Many[ChatMessage]
    max_completion_tokens: Integer | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0), NOT_BOOLEAN] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None

    @property
    def needs_sandbox(self) -> bool:
        return super().needs_sandbox or bool(self.chat_template or self.tools)

    def plan(
        self,
        builder: RequestBuilder,
        request_id: str,
        adapter: Adapter | None,
        defaults: Mapping[str, Any],
    ) -> tuple[Chat, Request]:
        """`defaults` are for its sampling."""
        toolbox = self._toolbox()
        params = self.sampling_params({"max_tokens": None, **defaults})
        chat = Chat(builder, list(map(dict, self.messages)), self.chat_options(), params, toolbox)
        request = chat.request(request_id, self.own_prompt_fields(builder), adapter)
        self.check_max_tokens(request, builder.limits)
        check_call_size(request, 1)
        return chat, request

    def _toolbox(self) -> Toolbox | None:
        format_fields = list(self._structures())
        is_parallel = self.parallel_tool_calls is not False
        toolbox = toolbox_for(self.tools or [], self.tool_choice, is_parallel=is_parallel)
        if format_fields and toolbox is not None and toolbox.is_forced:
            problem = "cannot be used when tool_choice forces a call"
            raise InvalidRequestError(format_fields[0], problem)
        return toolbox

    def own_name(self, param: str) -> str:
        if param == "prompt":
            return "messages"
        if param == "logprobs":
            return "top_logprobs"
        if param == "max_tokens" and self.max_completion_tokens is not None:
            return "max_completion_tokens"
        if param == "structured_outputs" and not self._structures():
            return "tools"  # the grammar was made from them
        return super().own_name(param)

    def _settings(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs", "needs logprobs to be true")
        settings = super()._settings()
        if self.max_completion_tokens is not None:
            settings["max_tokens"] = self.max_completion_tokens
        num_top = self.top_logprobs or 0
        settings["logprobs"] = num_top if self.logprobs else None
        return settings
