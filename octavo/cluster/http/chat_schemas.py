"""The body of a chat."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from octavo.cluster.http.fields import Body, Many, example
from octavo.cluster.http.schemas import GenerationBody
from octavo.cluster.http.tools import MAX_TOOLS, Tool, Toolbox, ToolChoice
from octavo.engine.errors import InvalidRequestError
from octavo.replicas.chat import ChatOptions
from octavo.replicas.prompts import RequestBuilder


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

    def chat_prompt(self, messages: list[ChatMessage], builder: RequestBuilder) -> dict[str, Any]:
        options = ChatOptions(
            self.chat_template,
            self.add_generation_prompt is not False,
            bool(self.continue_final_message),
            self.chat_template_kwargs,
            [tool.definition() for tool in self.tools or ()],
            is_trusted=False,
        )
        return builder.chat_prompt([dict(message) for message in messages], options)


class ChatBody(GenerationBody, ChatFields):
    model_config = ConfigDict(
        json_schema_extra=example(messages=[{"role": "user", "content": "Hello!"}], max_tokens=32)
    )

    messages: Many[ChatMessage]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(default=None, ge=0)
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None

    def toolbox(self) -> Toolbox | None:
        parallel, has_format = self.parallel_tool_calls is not False, bool(self._structures())
        return Toolbox.of(self.tools or [], self.tool_choice, parallel, has_format)

    def own_name(self, param: str) -> str:
        if param == "max_tokens" and self.max_completion_tokens is not None:
            return "max_completion_tokens"
        if param == "structured_outputs" and not self._structures():
            return "tools"
        return {"logprobs": "top_logprobs", "prompt": "messages"}.get(
            param, super().own_name(param)
        )

    def _settings(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs", "needs logprobs to be true")
        settings = super()._settings()
        if self.max_completion_tokens is not None:
            settings["max_tokens"] = self.max_completion_tokens
        return settings | {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}
