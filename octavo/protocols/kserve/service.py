"""The calls of `inference.GRPCInferenceService`."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, aclosing, asynccontextmanager, nullcontext
from typing import Any
from uuid import uuid4

from grpc import StatusCode
from tritonclient.grpc import service_pb2

from octavo import __version__
from octavo.calls.catalog import Catalog, Target
from octavo.calls.errors import BodyError, OverloadedError, UnavailableError, UnknownModelError
from octavo.calls.origin import Origin
from octavo.engine.errors import EngineError, InvalidRequestError
from octavo.protocols.drain import Drain
from octavo.protocols.kserve.contract import TENSOR_OF_PARAM
from octavo.protocols.kserve.inputs import Inference, read_inferences
from octavo.protocols.kserve.messages import InferRequest, stream_response, unary_response
from octavo.protocols.kserve.metadata import model_config, model_metadata
from octavo.protocols.kserve.responses import Responses
from octavo.protocols.kserve.stops import Stops
from octavo.protocols.kserve.tensors import asks_to_stop, count_rows

logger = logging.getLogger("ray.serve")

_DEFAULT_NAME = "tensorrt_llm"  # means the first model
_STATUS = {
    UnknownModelError: StatusCode.NOT_FOUND,
    InvalidRequestError: StatusCode.INVALID_ARGUMENT,
    BodyError: StatusCode.INVALID_ARGUMENT,
    OverloadedError: StatusCode.RESOURCE_EXHAUSTED,
    UnavailableError: StatusCode.UNAVAILABLE,
    EngineError: StatusCode.INTERNAL,
}


class InferenceService:
    """The two inference calls take and give bytes; see `messages`."""

    def __init__(self, catalog: Catalog, stops: Stops, drain: Drain | None = None) -> None:
        self._catalog = catalog
        self._stops = stops
        self._drain = drain or Drain()

    async def ServerLive(self, request: Any, context: Any) -> Any:
        return service_pb2.ServerLiveResponse(live=True)

    async def ServerReady(self, request: Any, context: Any) -> Any:
        ready = all(model.is_available for model in self._catalog.models)
        return service_pb2.ServerReadyResponse(ready=ready and not self._drain.has_begun)

    async def ServerMetadata(self, request: Any, context: Any) -> Any:
        return service_pb2.ServerMetadataResponse(name="octavo", version=__version__)

    async def ModelReady(self, request: Any, context: Any) -> Any:
        try:
            target = await self._find(request.name, request.version)
            ready = target.model.is_available
        except UnknownModelError:
            ready = False
        return service_pb2.ModelReadyResponse(ready=ready and not self._drain.has_begun)

    async def ModelMetadata(self, request: Any, context: Any) -> Any:
        async with _errors_as_status(context):
            await self._find(request.name, request.version)
        return model_metadata(request.name)

    async def ModelConfig(self, request: Any, context: Any) -> Any:
        async with _errors_as_status(context):
            await self._find(request.name, request.version)
        return model_config(request.name)

    async def ModelInfer(self, data: bytes, context: Any) -> bytes:
        async with _errors_as_status(context):
            request = InferRequest(data)
            if asks_to_stop(request):
                self._stops.stop(context.peer(), request.message.id)
                return unary_response(request, {})
            in_flight = ExitStack()
            in_flight.enter_context(self._drain.call())
            context.add_done_callback(lambda _: in_flight.close())  # once the response has left
            with self._stops.watching(context.peer(), request.message.id) as stopped:
                [response] = [each async for each in self._infer(request, stopped, Origin.of())]
        return response

    async def ModelStreamInfer(self, messages: AsyncIterator[bytes], context: Any) -> None:
        """Requests run side by side. When the client has sent its last, they all still finish."""
        stream = _Stream(context)
        async with asyncio.TaskGroup() as tasks:
            async for data in messages:
                request = InferRequest()  # to address the error, if the message cannot be read
                try:
                    request = InferRequest(data)
                    is_stop = asks_to_stop(request)
                except (BodyError, InvalidRequestError) as error:
                    await stream.send_error(request, error)
                    continue
                if is_stop:
                    self._stops.stop(stream.origin, request.message.id)
                    await stream.send(stream_response(request, {}, is_last=True))
                    continue
                watch = ExitStack()  # entered now: the stop may be the very next message
                stopped = watch.enter_context(
                    self._stops.watching(stream.origin, request.message.id)
                )
                task = tasks.create_task(self._answer(request, stopped, stream))
                task.add_done_callback(lambda _, watch=watch: watch.close())  # type: ignore[misc]

    async def _answer(
        self, request: InferRequest, stopped: asyncio.Event, stream: "_Stream"
    ) -> None:
        try:
            with self._drain.call():
                responses = self._infer(request, stopped, stream.origin, stream.reading)
                async with aclosing(responses):
                    async for response in responses:
                        await stream.send(response)
        except Exception as error:
            if not stream.is_closed:
                await stream.send_error(request, error)

    async def _infer(
        self,
        request: InferRequest,
        stopped: asyncio.Event,
        origin: Origin,
        in_order: asyncio.Lock | None = None,
    ) -> AsyncGenerator[bytes, None]:
        """`in_order` is a stream's lock on reading its messages. A unary call has none."""

        def read() -> Responses:
            inferences = read_inferences(request, target, builder, f"infer-{uuid4().hex}")
            if in_order is None:
                _check_single(inferences)
            return Responses(request, inferences, builder.limits, on_stream=in_order is not None)

        async with in_order or nullcontext():  # a LoRA id must not overtake its weights
            target = await self._find(request.message.model_name, request.message.model_version)
            target.model.check_room(origin.caller, count_rows(request))
            builder = await target.model.request_builder()
            responses = await asyncio.to_thread(read)
        origin.mark(responses.requests)
        may_restart = target.model.control is not None
        with target.model.start(responses.requests, responses.prompt_output) as running:
            stopping = asyncio.create_task(stopped.wait())
            stopping.add_done_callback(lambda _: running.cancel())
            try:
                async for response in responses.encoded(running, may_restart):
                    yield response
            finally:
                stopping.cancel()

    async def _find(self, name: str, version: str) -> Target:
        if version not in ("", "1"):
            raise UnknownModelError("model_version", "must be 1, or empty")
        try:
            return await self._catalog.find(name, "model_name")
        except UnknownModelError:
            if name != _DEFAULT_NAME:
                raise
        return Target(name, self._catalog.models[0])


class _Stream:
    def __init__(self, context: Any) -> None:
        self.origin = Origin.of()  # its requests are one caller's
        self.reading = asyncio.Lock()
        self._context = context
        self._writing = asyncio.Lock()  # gRPC takes one write at a time

    @property
    def is_closed(self) -> bool:
        return bool(self._context.done())

    async def send(self, response: bytes) -> None:
        async with self._writing:
            await self._context.write(response)

    async def send_error(self, request: InferRequest, error: Exception) -> None:
        status, message = _describe(error)
        await self.send(stream_response(request, {}, True, f"{status.name}: {message}"))


def _check_single(inferences: list[Inference]) -> None:
    params = inferences[0].request.params
    asks_for_several = {
        "input_ids": len(inferences) > 1,
        "streaming": inferences[0].streams,
        "num_return_sequences": params.n > 1 and not params.beam_width,
    }
    for name, asks in asks_for_several.items():
        if asks:
            raise InvalidRequestError(name, "asks for several responses; use ModelStreamInfer")


@asynccontextmanager
async def _errors_as_status(context: Any) -> AsyncIterator[None]:
    try:
        yield
    except Exception as error:
        metadata = []
        if isinstance(error, OverloadedError):  # gRPC's own `Retry-After`
            metadata.append(("grpc-retry-pushback-ms", str(1000 * error.retry_after_s)))
        status, message = _describe(error)
        await context.abort(status, message, tuple(metadata))


def _describe(error: Exception) -> tuple[StatusCode, str]:
    if isinstance(error, InvalidRequestError):
        error.param = TENSOR_OF_PARAM.get(error.param, error.param)
    for kind, status in _STATUS.items():
        if isinstance(error, kind):
            return status, str(error)
    logger.error("Unexpected error in a request.", exc_info=error)
    return StatusCode.INTERNAL, "internal error; the gateway's log has the details"
