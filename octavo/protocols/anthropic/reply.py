"""A message, whole or as events."""

import json
from collections.abc import Iterator

from octavo.calls.prompts import RequestBuilder
from octavo.engine.adapters import Adapter
from octavo.engine.request import Delta
from octavo.protocols.anthropic.body import MessagesBody
from octavo.protocols.http.errors import describe_for_anthropic
from octavo.protocols.http.formats import Json
from octavo.protocols.openai.block_reply import BlockReply, emptied
from octavo.text.parsers.events import Content, Event, Reasoning, ToolCall

_SIGNATURE = "unsigned"  # clients need one, and send it back. It is never checked.


class MessagesReply(BlockReply):
    def __init__(
        self,
        body: MessagesBody,
        builder: RequestBuilder,
        *,
        model: str,
        key: str,
        adapter: Adapter | None = None,
    ) -> None:
        super().__init__(body, builder, f"msg_{key}", adapter, builder.limits.sampling_defaults)
        self._envelope = {"id": f"msg_{key}", "type": "message", "role": "assistant"}
        self._envelope["model"] = model

    def error_event(self, error: Exception) -> Json:
        _, content = describe_for_anthropic(error)
        return content

    def _begin(self) -> Iterator[Json]:
        ending = {"stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": self._message(ending)}

    def _keep_alive(self) -> Json:
        return {"type": "ping"}

    def _start_block(self, first: Event) -> Iterator[Json]:
        block = _block(first)
        block = emptied(block, block.keys() - {"type", "id", "name"})
        yield self._block_event("start", content_block=block)

    def _extend_block(self, piece: Event) -> Json:
        match piece:
            case Reasoning(text):
                delta = {"type": "thinking_delta", "thinking": text}
            case Content(text):
                delta = {"type": "text_delta", "text": text}
            case ToolCall(_, arguments):
                delta = {"type": "input_json_delta", "partial_json": arguments}
        return self._block_event("delta", delta=delta)

    def _stop_block(self, block: Event, last: Delta | None) -> Iterator[Json]:
        if isinstance(block, Reasoning):
            signature = {"type": "signature_delta", "signature": _SIGNATURE}
            yield self._block_event("delta", delta=signature)
        yield self._block_event("stop")

    def _end(self, last: Delta) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(last), "usage": self._usage_json()}
        yield {"type": "message_stop"}

    def _result(self, last: Delta) -> Json:
        return self._message(self._ending(last))

    def _message(self, ending: Json) -> Json:
        return self._envelope | {
            "content": list(map(_block, self._blocks)),
            **ending,
            "usage": self._usage_json(),
            "weight_version": self._versions.label(),
        }

    def _ending(self, last: Delta) -> Json:
        stop_sequence = None
        if last.finish_reason == "abort":  # by a trainer's pause; sending it back continues it
            reason = "pause_turn"
        elif last.finish_reason == "length":
            reason = "max_tokens"
        elif self._reader.num_calls:
            reason = "tool_use"
        elif isinstance(last.stop_reason, str):
            reason = "stop_sequence"
            stop_sequence = last.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop_sequence}

    def _usage_json(self) -> Json:
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated_tokens,
        }

    def _block_event(self, kind: str, **fields: Json) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks), **fields}


def _block(block: Event) -> Json:
    match block:
        case Reasoning(text):
            return {"type": "thinking", "thinking": text, "signature": _SIGNATURE}
        case Content(text):
            return {"type": "text", "text": text}
        case ToolCall(name, arguments, call_id):
            return {"type": "tool_use", "id": call_id, "name": name, "input": json.loads(arguments)}
