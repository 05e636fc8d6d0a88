"""A response's tools, as the plain functions of a chat."""

from typing import Any, NamedTuple

from octavo.engine.errors import InvalidRequestError
from octavo.protocols.http.formats import Json
from octavo.protocols.openai.translated import unsupported

_KINDS = {"function": "a name", "custom": "a name", "namespace": "a name and tools"}
_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class FlatTool(NamedTuple):
    identity: Json  # its `name`, and its `namespace` if it has one
    is_custom: bool  # it takes text, and not an object
    for_chat: Json


def flat_name(item: Json) -> str:
    """Of a tool, a call or a choice."""
    namespace = item.get("namespace")
    return f"{namespace}__{item['name']}" if namespace else str(item["name"])


def flatten(tools: list[Any]) -> dict[str, FlatTool]:
    found: list[FlatTool] = []
    for tool in tools:
        match tool:
            case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                found += [_flat(member, {"namespace": namespace}) for member in members]
            case _:
                found.append(_flat(tool, {}))

    by_name = {flat_name(tool.identity): tool for tool in found}
    if len(by_name) < len(found):
        raise InvalidRequestError("tools", "has two functions with one name")
    return by_name


def _flat(tool: Any, scope: Json) -> FlatTool:
    match tool:
        case {"type": "function", "name": str(name)}:
            function = {key: tool.get(key) for key in ("description", "parameters")}
        case {"type": "custom", "name": str(name)}:
            function = {"description": _with_grammar(tool), "parameters": _ONE_STRING}
        case _:
            raise unsupported("tools", tool, _KINDS)
    identity = scope | {"name": name}
    function |= {"name": flat_name(identity), "defer_loading": tool.get("defer_loading")}
    return FlatTool(identity, tool["type"] == "custom", {"function": function})


def _with_grammar(tool: Json) -> Any:
    """The model is told of a custom tool's grammar, but not held to it."""
    description = tool.get("description")
    match tool.get("format"):
        case {"syntax": str(syntax), "definition": str(grammar)}:
            return f"{description or ''}\n\nThe input must match this {syntax}:\n{grammar}".strip()
    return description
