"""A chat's `tools` and `tool_choice`."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from octavo.calls.tools import Toolbox
from octavo.engine.errors import InvalidRequestError
from octavo.engine.structured import check_nesting

MAX_TOOLS = 512

_HIDDEN_FROM_MODEL = ("strict", "defer_loading")


class Function(BaseModel):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None  # a forced call always is
    defer_loading: Literal[False] | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function
    defer_loading: Literal[False] | None = None

    def definition(self) -> dict[str, Any]:
        """What the chat template is given."""
        shown = {
            name: value
            for name, value in self.function
            if value is not None and name not in _HIDDEN_FROM_MODEL
        }
        return {"type": self.type, "function": shown}


ToolChoice = Literal["none", "auto", "required"] | Tool


def toolbox_for(
    tools: list[Tool], choice: ToolChoice | None, *, is_parallel: bool
) -> Toolbox | None:
    """None if the reply may call nothing."""
    schemas = {tool.function.name: tool.function.parameters for tool in tools}
    if len(schemas) < len(tools):
        raise InvalidRequestError("tools", "has two functions with one name")
    for schema in schemas.values():
        check_nesting("tools", schema)

    if isinstance(choice, Tool):
        name = choice.function.name
        if name not in schemas:
            raise InvalidRequestError("tool_choice", f"names {name!r}, which is not in tools")
        return Toolbox({name: schemas[name]}, is_forced=True, is_parallel=False)
    is_forced = choice == "required"
    if is_forced and not tools:
        raise InvalidRequestError("tool_choice", "is required, but there are no tools")
    if not tools or choice == "none":
        return None
    return Toolbox(schemas, is_forced, is_parallel)
