"""The calls of `inference.GRPCInferenceService`."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, aclosing, asynccontextmanager, nullcontext
from typing import Any
from uuid import uuid4

from grpc import StatusCode
from tritonclient.grpc import service_pb2, service_pb2_grpc

from octavo import __version__
from octavo.cluster.catalog import Catalog, Target
from octavo.cluster.errors import OverloadedError, UnavailableError, UnknownModelError
from octavo.cluster.kserve.inputs import Inference, read_inferences
from octavo.cluster.kserve.metadata import model_config, model_metadata
from octavo.cluster.kserve.outputs import Replies
from octavo.cluster.kserve.stops import Stops
from octavo.cluster.kserve.tensors import asks_to_stop, response_to
from octavo.engine.errors import EngineError, InvalidRequestError

logger = logging.getLogger("ray.serve")

_DEFAULT_NAME = "tensorrt_llm"  # means the first model
_STATUS = {
    UnknownModelError: StatusCode.NOT_FOUND,
    InvalidRequestError: StatusCode.INVALID_ARGUMENT,
    OverloadedError: StatusCode.RESOURCE_EXHAUSTED,
    UnavailableError: StatusCode.UNAVAILABLE,
    EngineError: StatusCode.INTERNAL,
}


class InferenceService(service_pb2_grpc.GRPCInferenceServiceServicer):
    def __init__(self, catalog: Catalog, stops: Stops) -> None:
        self._catalog = catalog
        self._stops = stops

    async def ServerLive(self, request: Any, context: Any) -> Any:
        return service_pb2.ServerLiveResponse(live=True)

    async def ServerReady(self, request: Any, context: Any) -> Any:
        return service_pb2.ServerReadyResponse(
            ready=all(m.is_available for m in self._catalog.models)
        )

    async def ServerMetadata(self, request: Any, context: Any) -> Any:
        return service_pb2.ServerMetadataResponse(name="octavo", version=__version__)

    async def ModelReady(self, request: Any, context: Any) -> Any:
        try:
            ready = (await self._find(request.name, request.version)).model.is_available
        except UnknownModelError:
            ready = False
        return service_pb2.ModelReadyResponse(ready=ready)

    async def ModelMetadata(self, request: Any, context: Any) -> Any:
        async with _errors_as_status(context):
            await self._find(request.name, request.version)
        return model_metadata(request.name)

    async def ModelConfig(self, request: Any, context: Any) -> Any:
        async with _errors_as_status(context):
            await self._find(request.name, request.version)
        return model_config(request.name)

    async def ModelInfer(self, request: Any, context: Any) -> Any:
        async with _errors_as_status(context):
            if asks_to_stop(request):
                self._stops.stop(context.peer(), request.id)
                return response_to(request, {})
            with self._stops.watching(context.peer(), request.id) as stopped:
                [(response, _)] = [each async for each in self._infer(request, stopped)]
        return response

    async def ModelStreamInfer(self, requests: AsyncIterator[Any], context: Any) -> None:
        """Requests run side by side. When the client has sent its last, they all still finish."""
        stream = _Stream(context)
        origin = uuid4()
        async with asyncio.TaskGroup() as tasks:
            async for request in requests:
                try:
                    stops = asks_to_stop(request)
                except InvalidRequestError as error:
                    await stream.send_error(request, error)
                    continue
                if stops:
                    self._stops.stop(origin, request.id)
                    await stream.send(request, response_to(request, {}), is_last=True)
                    continue
                watch = ExitStack()  # entered now: the stop may be the very next message
                stopped = watch.enter_context(self._stops.watching(origin, request.id))
                task = tasks.create_task(self._answer(request, stopped, stream))
                task.add_done_callback(lambda _, watch=watch: watch.close())  # type: ignore[misc]

    async def _answer(self, request: Any, stopped: asyncio.Event, stream: "_Stream") -> None:
        try:
            async with aclosing(self._infer(request, stopped, stream.reading)) as responses:
                async for response, is_last in responses:
                    await stream.send(request, response, is_last)
        except Exception as error:
            if not stream.is_closed:
                await stream.send_error(request, error)

    async def _infer(
        self, request: Any, stopped: asyncio.Event, in_order: asyncio.Lock | None = None
    ) -> AsyncGenerator[tuple[Any, bool], None]:
        """Each response, and whether it is the last. A stream gives its lock."""
        async with in_order or nullcontext():  # a LoRA id must not overtake its weights
            target = await self._find(request.model_name, request.model_version)
            builder = await target.model.request_builder()
            key = f"infer-{uuid4().hex}"
            inferences = await asyncio.to_thread(read_inferences, request, target, builder, key)
        if in_order is None:
            _check_single(inferences)
        rows = [Replies(inference, builder.limits) for inference in inferences]
        generation = target.model.start([inference.request for inference in inferences])
        stopping = asyncio.create_task(stopped.wait())
        stopping.add_done_callback(lambda _: generation.cancel())
        try:
            async for update in generation:
                for reply in (reply for index, delta in update for reply in rows[index].add(delta)):
                    yield response_to(request, reply), all(row.finished for row in rows)
            for reply in (reply for row in rows for reply in row.cut_short()):
                yield response_to(request, reply), all(row.finished for row in rows)
        finally:
            stopping.cancel()
            generation.cancel()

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
        self.reading = asyncio.Lock()
        self._context = context
        self._writing = asyncio.Lock()  # gRPC takes one write at a time

    @property
    def is_closed(self) -> bool:
        return bool(self._context.done())

    async def send(self, request: Any, response: Any, is_last: bool) -> None:
        option = request.parameters.get("triton_enable_empty_final_response")
        ends_empty = is_last and bool(response.outputs) and option is not None and option.bool_param
        await self._write(response, is_last and not ends_empty)
        if ends_empty:
            await self._write(response_to(request, {}), is_last=True)

    async def send_error(self, request: Any, error: Exception) -> None:
        status, message = _describe(error)
        await self._write(response_to(request, {}), True, f"{status.name}: {message}")

    async def _write(self, response: Any, is_last: bool, error: str = "") -> None:
        response.parameters["triton_final_response"].bool_param = is_last
        message = service_pb2.ModelStreamInferResponse(infer_response=response, error_message=error)
        async with self._writing:
            await self._context.write(message)


def _check_single(inferences: list[Inference]) -> None:
    params = inferences[0].request.params
    several = {
        "input_ids": len(inferences) > 1,
        "streaming": inferences[0].streams,
        "num_return_sequences": params.n > 1 and not params.beam_width,
    }
    for name in filter(several.get, several):
        raise InvalidRequestError(name, "asks for several responses; use ModelStreamInfer")


@asynccontextmanager
async def _errors_as_status(context: Any) -> AsyncIterator[None]:
    try:
        yield
    except Exception as error:
        await context.abort(*_describe(error))


def _describe(error: Exception) -> tuple[StatusCode, str]:
    for kind, status in _STATUS.items():
        if isinstance(error, kind):
            return status, str(error)
    logger.error("Unexpected error in a request.", exc_info=error)
    return StatusCode.INTERNAL, "internal error; the gateway's log has the details"
