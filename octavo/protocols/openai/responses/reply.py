"""A response, whole or as events."""

import json
from collections.abc import Iterator
from itertools import count

from octavo.calls.prompts import RequestBuilder
from octavo.engine.adapters import Adapter
from octavo.engine.request import Delta
from octavo.protocols.http.errors import describe_error
from octavo.protocols.http.formats import Json
from octavo.protocols.openai.block_reply import BlockReply, emptied
from octavo.protocols.openai.responses.body import ResponsesBody
from octavo.text.parsers.events import Content, Event, Reasoning, ToolCall

_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p")
_INCOMPLETE = {"length": "max_output_tokens", "abort": None}


class ResponsesReply(BlockReply):
    def __init__(
        self,
        body: ResponsesBody,
        builder: RequestBuilder,
        *,
        model: str,
        key: str,
        created: int,
        adapter: Adapter | None = None,
    ) -> None:
        # Clients take an incomplete response for a failure, so a checkpoint's limit is no default.
        defaults = builder.limits.sampling_defaults | {"max_tokens": None}
        super().__init__(body, builder, f"resp_{key}", adapter, defaults)
        self._key = key
        self._tools = body.flat_tools
        self._numbers = count()
        self._items: list[Json] = []  # that are done
        self._envelope: Json = {
            "id": f"resp_{key}",
            "object": "response",
            "created_at": created,
            "model": model,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
            **{name: getattr(body, name) for name in _ECHOED},
        }

    def error_event(self, error: Exception) -> Json:
        status, content = describe_error(error)
        code = "server_error" if status >= 500 else "invalid_prompt"
        details = {"code": code, "message": content["error"]["message"]}
        return self._event("failed", response=self._response("failed") | {"error": details})

    def _begin(self) -> Iterator[Json]:
        yield self._event("created", response=self._response("in_progress"))
        yield self._keep_alive()

    def _keep_alive(self) -> Json:
        return self._event("in_progress", response=self._response("in_progress"))

    def _start_block(self, first: Event) -> Iterator[Json]:
        item = self._item(first, "in_progress")
        item = emptied(item, item.keys() & {"arguments", "content", "input"})
        yield self._event("output_item.added", output_index=len(self._blocks), item=item)
        if not isinstance(first, ToolCall):
            yield self._item_event("content_part.added", first, part=_part(type(first)("")))

    def _extend_block(self, piece: Event) -> Json:
        name, _, text = self._stream_of(piece)
        return self._item_event(f"{name}.delta", piece, delta=text)

    def _stop_block(self, block: Event, last: Delta | None) -> Iterator[Json]:
        name, field, text = self._stream_of(block)
        if isinstance(block, ToolCall):
            own_name = self._tools[block.name].identity["name"]
            yield self._item_event(f"{name}.done", block, name=own_name, **{field: text})
        else:
            yield self._item_event(f"{name}.done", block, **{field: text})
            yield self._item_event("content_part.done", block, part=_part(block))
        item = self._item(block, "completed" if last is None else _status(last))
        self._items.append(item)
        yield self._event("output_item.done", output_index=len(self._blocks), item=item)

    def _end(self, last: Delta) -> Iterator[Json]:
        yield self._event(_status(last), response=self._result(last))

    def _result(self, last: Delta) -> Json:
        usage = self._usage
        response = self._response(_status(last))
        if last.finish_reason in _INCOMPLETE:
            response["incomplete_details"] = {"reason": _INCOMPLETE[last.finish_reason]}
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "output_tokens": usage.generated_tokens,
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": self._reader.num_reasoning_tokens},
        }
        return response

    def _response(self, status: str) -> Json:
        return self._envelope | {
            "status": status,
            "output": list(self._items),
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "weight_version": self._versions.label(),
        }

    def _item(self, block: Event, status: str) -> Json:
        common = {"id": self._item_id(block), "status": status}
        match block:
            case Reasoning():
                return common | {"type": "reasoning", "summary": [], "content": [_part(block)]}
            case Content():
                return common | {"type": "message", "role": "assistant", "content": [_part(block)]}
            case ToolCall():
                tool = self._tools[block.name]
                _, field, text = self._stream_of(block)
                kind = "custom_tool_call" if tool.is_custom else "function_call"
                return common | tool.identity | {"type": kind, "call_id": block.id, field: text}

    def _stream_of(self, block: Event) -> tuple[str, str, str]:
        """The name of its events, the field of the last one, and its text."""
        match block:
            case Reasoning(text):
                return "reasoning_text", "text", text
            case Content(text):
                return "output_text", "text", text
            case ToolCall(name, arguments):
                if not self._tools[name].is_custom:
                    return "function_call_arguments", "arguments", arguments
                given = json.loads(arguments).get("input")
                return "custom_tool_call_input", "input", given if type(given) is str else arguments

    def _item_id(self, block: Event) -> str:
        prefix = {Reasoning: "rs", Content: "msg", ToolCall: "fc"}[type(block)]
        return f"{prefix}_{self._key}{len(self._blocks)}"

    def _item_event(self, kind: str, block: Event, /, **fields: object) -> Json:
        fields |= {"item_id": self._item_id(block), "output_index": len(self._blocks)}
        if not isinstance(block, ToolCall):
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(kind, **fields)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _part(block: Reasoning | Content) -> Json:
    if isinstance(block, Reasoning):
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}


def _status(last: Delta) -> str:
    return "incomplete" if last.finish_reason in _INCOMPLETE else "completed"
