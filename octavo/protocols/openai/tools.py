"""A chat call's tools: their definitions, and the grammar that forces a call."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import BaseModel, Field

from octavo.engine.errors import InvalidRequestError
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.structured import check_nesting
from octavo.text.grammars import json_rule
from octavo.text.parsers.tool_calls import OPENERS, ToolCallParser
from octavo.text.tokenizer import Tokenizer

MAX_TOOLS = 512

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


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
        """As the model is shown it."""
        hidden = ("strict", "defer_loading")
        shown = {
            name: value for name, value in self.function if value is not None and name not in hidden
        }
        return {"type": self.type, "function": shown}


ToolChoice = Literal["none", "auto", "required"] | Tool


@dataclass(frozen=True)
class Toolbox:
    """The functions that a reply may call."""

    functions: dict[str, Function]
    is_forced: bool
    is_parallel: bool
    has_format: bool = False  # a reply that calls nothing must follow a schema

    @staticmethod
    def of(
        tools: list[Tool], choice: ToolChoice | None, parallel: bool, has_format: bool
    ) -> "Toolbox | None":
        functions = {tool.function.name: tool.function for tool in tools}
        if len(functions) < len(tools):
            raise InvalidRequestError("tools", "has two functions with one name")
        for function in functions.values():
            check_nesting("tools", function.parameters)
        if isinstance(choice, Tool):
            if (name := choice.function.name) not in functions:
                raise InvalidRequestError("tool_choice", f"names {name!r}, which is not in tools")
            return Toolbox({name: functions[name]}, is_forced=True, is_parallel=False)
        if choice == "required" and not tools:
            raise InvalidRequestError("tool_choice", "is required, but there are no tools")
        if not tools or choice == "none":
            return None
        return Toolbox(functions, choice == "required", parallel, has_format)

    def parser(self) -> ToolCallParser:
        return ToolCallParser(self.functions, needs_tag=self.has_format and not self.is_forced)

    def applied_to(self, params: SamplingParams, tokenizer: Tokenizer) -> SamplingParams:
        if not params.detokenize:
            raise InvalidRequestError("tools", "needs detokenize")
        tags = {tag: tokenizer.added_ids[tag] for tag in OPENERS if tag in tokenizer.added_ids}
        if self.is_forced:
            return replace(params, structured_outputs={"grammar": self._grammar("", "")})
        if tokenizer.special_ids.intersection(tags.values()):
            params = replace(params, skip_special_tokens=False)
        if params.structured_outputs is None:
            return params
        if "json" not in params.structured_outputs:
            raise InvalidRequestError("tools", "can be combined only with a JSON format")
        answer = json_rule(json.loads(params.structured_outputs["json"]))
        opener = next((f"<[{token_id}]>" for token_id in tags.values()), json.dumps(OPENERS[0]))
        grammar = self._grammar(opener, f" | answer\nanswer: {answer}")
        return replace(params, structured_outputs={"grammar": grammar})

    def _grammar(self, opener: str, alternative: str) -> str:
        more = ' ("\\n" call)*' if self.is_parallel else ""
        calls, rules = [], []
        for index, function in enumerate(self.functions.values()):
            head = json.dumps(f'{{"name": "{function.name}", "arguments": ')
            calls.append(f'{opener} {head} arguments_{index} "}}"')
            rules.append(f"arguments_{index}: {json_rule(_as_object(function.parameters))}")
        return "\n".join([f"start: call{more}{alternative}", f"call: {' | '.join(calls)}", *rules])


def _as_object(parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    return {**(parameters or _NO_PARAMETERS), "type": "object"}
