"""The encoded responses to one inference message."""

from asyncio import to_thread
from collections.abc import AsyncIterator, Iterator

from octavo.calls.async_loop import RunningCall
from octavo.calls.call import Update
from octavo.calls.sizes import is_small, prompt_output_bytes
from octavo.engine.limits import Limits
from octavo.protocols.kserve.inputs import Inference
from octavo.protocols.kserve.messages import InferRequest, stream_response, unary_response
from octavo.protocols.kserve.outputs import OutputTensors, Replies

_BATCH_BYTES = 2**16


class Responses:
    def __init__(
        self, request: InferRequest, inferences: list[Inference], limits: Limits, on_stream: bool
    ) -> None:
        self.requests = [inference.request for inference in inferences]
        self.prompt_output = prompt_output_bytes(self.requests, limits.vocab_size)
        self._request = request
        self._on_stream = on_stream
        self._rows = [Replies(inference, limits) for inference in inferences]
        self._unfinished = set(self._rows)
        self._streams = any(inference.streams for inference in inferences)
        option = request.message.parameters.get("triton_enable_empty_final_response")
        self._ends_empty = option is not None and option.bool_param

    async def encoded(self, running: RunningCall, may_restart: bool) -> AsyncIterator[bytes]:
        async for update in self._updates(running, may_restart):
            responses = self._encode_update(update)
            if self._is_small(update):
                for response in responses:
                    yield response
            else:
                async for response in _on_a_thread(responses):
                    yield response
        if self._unfinished:  # the client stopped the call
            async for response in _on_a_thread(self._encode_stopped()):
                yield response

    async def _updates(self, running: RunningCall, may_restart: bool) -> AsyncIterator[Update]:
        """A request can start again on new weights only while none of its output is taken."""
        if may_restart and not self._streams:
            yield await running.whole()
        else:
            async for update in running:
                yield update

    def _is_small(self, update: Update) -> bool:
        """A last response holds the whole output, and any response the prompt's logits."""
        if any(delta.finish_reason for _, delta in update.deltas):
            return False
        return is_small(update.deltas, self.prompt_output.total())

    def _encode_update(self, update: Update) -> Iterator[bytes]:
        for index, delta in update.deltas:
            row = self._rows[index]
            for reply in row.add(delta):
                yield from self._encode(row, reply)

    def _encode_stopped(self) -> Iterator[bytes]:
        for row in self._rows:
            for reply in row.cut_short():
                yield from self._encode(row, reply)

    def _encode(self, row: Replies, reply: OutputTensors) -> Iterator[bytes]:
        if row.finished:
            self._unfinished.discard(row)
        is_last = not self._unfinished
        if not self._on_stream:
            yield unary_response(self._request, reply, row.weight_version)
            return
        is_final = is_last and not self._ends_empty
        yield stream_response(self._request, reply, is_final, weight_version=row.weight_version)
        if is_last and self._ends_empty:
            yield stream_response(self._request, {}, is_last=True)


async def _on_a_thread(responses: Iterator[bytes]) -> AsyncIterator[bytes]:
    """In batches, since a trip to a thread costs more than a small response."""

    def next_batch() -> list[bytes]:
        batch = []
        size = 0
        for response in responses:
            batch.append(response)
            size += len(response)
            if size >= _BATCH_BYTES:
                break
        return batch

    while batch := await to_thread(next_batch):
        for response in batch:
            yield response
