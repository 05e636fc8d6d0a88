"""The gateway's side of single calls to one model's replicas."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any

from grpc import RpcError
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentHandle

from octavo.cluster.errors import NoReplicaError, ReplicaLostError, UnavailableError
from octavo.cluster.routing.fleet import Fleet
from octavo.cluster.routing.policy import Ticket
from octavo.engine.config import EngineConfig
from octavo.engine.errors import EngineError, EngineLostError, InvalidRequestError
from octavo.engine.limits import Limits
from octavo.engine.request import Request
from octavo.replicas import wire

_ROUTING_POLL_S = 0.5
_LOSSES = (RayError, RayServeException, RpcError, TimeoutError)


class ReplicaPool:
    """A call that fails raises `NoReplicaError` if no engine took it, else `ReplicaLostError`."""

    def __init__(self, handle: DeploymentHandle, fleet: Fleet, engine: EngineConfig) -> None:
        self.fleet = fleet
        self._status = handle.status
        self._generate = handle.options(method_name="generate", stream=True)
        self._block_size = engine.block_size
        self._silence_s = engine.stall_timeout_s

    async def limits(self, patience_s: float) -> Limits:
        """Asks a replica, which starts one if the model is scaled to zero."""
        try:
            with _cancelling(self._status.remote()) as response:
                async with asyncio.timeout(min(patience_s, self._silence_s)):
                    limits: Limits = wire.unpack(await response)[0].limits
        except DeploymentUnavailableError as error:
            raise _translated(error) from None
        except (*_LOSSES, EngineError) as error:
            raise NoReplicaError from error
        return limits

    async def generate(
        self, request: Request, patience_s: float
    ) -> AsyncGenerator[wire.Progress, None]:
        """Waits up to `patience_s` to be routed. Closing this aborts the request."""
        policy, ticket = self.fleet.policy, Ticket(request, self._block_size)
        try:
            call = self._generate.remote(wire.pack(request), ticket=ticket)
            with _cancelling(call) as response:
                message = await self._first_message(response, ticket, patience_s)
                while message is not None:
                    progress: wire.Progress = wire.unpack(message)
                    if progress.deltas:
                        policy.prompt_done(ticket, progress.num_steps)
                        yield progress
                    async with asyncio.timeout(self._silence_s):
                        message = await anext(response, None)
        except (*_LOSSES, EngineError, InvalidRequestError) as error:
            translated = _translated(error)
            if isinstance(translated, NoReplicaError | ReplicaLostError):
                policy.suspect(ticket.replica)
            raise translated from None
        finally:
            policy.end(ticket)

    async def _first_message(self, response: Any, ticket: Ticket, patience_s: float) -> Any:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + patience_s
        timer: asyncio.TimerHandle

        def check_routed() -> None:
            # The silence of a replica is timed from when it got the request, or a little later.
            nonlocal timer
            if ticket.replica is not None:
                timeout.reschedule(loop.time() + self._silence_s)
            elif loop.time() >= deadline:
                timeout.reschedule(loop.time())
            else:
                timer = loop.call_later(_ROUTING_POLL_S, check_routed)

        timer = loop.call_later(_ROUTING_POLL_S, check_routed)
        try:
            async with asyncio.timeout(None) as timeout:
                return await anext(response)
        except TimeoutError:
            if ticket.replica is None:
                raise NoReplicaError from None
            raise
        finally:
            timer.cancel()


@contextmanager
def _cancelling(response: Any) -> Iterator[Any]:
    """Merely dropping a response would leave the replica working on it."""
    try:
        yield response
    except BaseException:
        response.cancel()
        raise


def _translated(error: Exception) -> Exception:
    if isinstance(error, DeploymentUnavailableError):
        return UnavailableError("this model's replicas fail to start; `serve status` says why")
    if isinstance(error, TimeoutError):
        return ReplicaLostError("the replica fell silent")
    match cause := error.cause if isinstance(error, RayTaskError) else error:
        case EngineLostError(accepted=False):
            return NoReplicaError()
        case EngineLostError():
            return ReplicaLostError(str(cause))
        case InvalidRequestError() | NoReplicaError():  # the first: this replica's cache is small
            return cause
        case RayError() | RayServeException() | RpcError():
            return ReplicaLostError(f"the replica was lost ({type(cause).__name__})")
    return EngineError(f"the replica failed this request: {cause!r}")
