"""The body of a response, and the chat that it stands for."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict

from octavo.engine.errors import InvalidRequestError
from octavo.protocols.http.fields import Integer, Many, Number, example, or_text
from octavo.protocols.http.formats import Json
from octavo.protocols.openai.chat_schemas import Effort
from octavo.protocols.openai.responses.items import as_messages
from octavo.protocols.openai.responses.tools import FlatTool, flat_name, flatten
from octavo.protocols.openai.translated import TranslatedBody, unsupported

_FORMATS = {"text": "nothing", "json_object": "nothing", "json_schema": "a schema"}
_Items = Annotated[Many[Json], or_text(lambda text: {"role": "user", "content": text})]


class ReasoningOptions(BaseModel):
    effort: Effort | None = None
    summary: str | None = None  # there is none: the reasoning itself is returned


class TextOptions(BaseModel):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


class ResponsesBody(TranslatedBody):
    model_config = ConfigDict(json_schema_extra=example(input="Hello!", max_output_tokens=32))
    own_names: ClassVar = {
        "max_tokens": "max_output_tokens",
        "messages": "input",
        "reasoning_effort": "reasoning.effort",
        "response_format": "text.format",
    }
    refused: ClassVar = {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "previous_response_id": (),
        "prompt": (),
        "truncation": ("disabled",),
    }

    input: _Items
    instructions: str | None = None
    max_output_tokens: Integer | None = None
    temperature: Number | None = None
    top_p: Number | None = None
    tools: Many[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    stream: bool | None = None
    include: Many[str] | None = None

    # Without effect.
    client_metadata: dict[str, Any] | None = None
    max_tool_calls: Integer | None = None  # it limits hosted tools
    metadata: dict[str, str] | None = None
    store: bool | None = None

    @cached_property
    def flat_tools(self) -> dict[str, FlatTool]:
        """By the names that the model sees."""
        tools = list(self.tools or ())
        for item in self.input:
            if item.get("type") == "additional_tools" and isinstance(item.get("tools"), list):
                tools += item["tools"]
        return flatten(tools)

    def _chat_fields(self) -> Json:
        if "message.output_text.logprobs" in (self.include or ()):
            raise InvalidRequestError("include", "cannot have logprobs on this route; use a chat")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return {
            "messages": system + as_messages(self.input),
            "max_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "tools": [tool.for_chat for tool in self.flat_tools.values()],
            "tool_choice": self._tool_choice(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self._response_format(),
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "stream": self.stream,
        }

    def _tool_choice(self) -> Json | str | None:
        choice = self.tool_choice
        if not isinstance(choice, dict):
            return choice
        match choice:
            case {"type": "function" | "custom", "name": str()}:
                return {"function": {"name": flat_name(choice)}}
        raise unsupported("tool_choice", choice, {"function": "a name", "custom": "a name"})

    def _response_format(self) -> Json | None:
        given = None if self.text is None else self.text.format
        match given:
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return {"type": "json_object"}
            case {"type": "json_schema", "schema": dict(schema)}:
                return {"type": "json_schema", "json_schema": {"schema": schema}}
        raise unsupported("text.format", given, _FORMATS)
