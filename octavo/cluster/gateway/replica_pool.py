"""The gateway's side of single calls to one model's replicas."""

import asyncio
import math
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing
from contextvars import Context

from grpc import RpcError
from ray.exceptions import RayError
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentHandle

from octavo.calls.errors import (
    NonRetryableError,
    NoReplicaError,
    ReplicaLostError,
    RequestMovedError,
)
from octavo.calls.progress import FeedMessage, Progress
from octavo.calls.sizes import request_bytes
from octavo.cluster.config.options import ModelConfig
from octavo.cluster.gateway.feeds import Feeds
from octavo.cluster.gateway.mover import Mover
from octavo.cluster.gateway.silence import Addressed, SilenceWatch
from octavo.cluster.routing.info import RoutingInfo
from octavo.cluster.routing.replica_set import ReplicaSet
from octavo.engine.commands import Command, Reply
from octavo.engine.errors import EngineError, EngineLostError, InvalidRequestError, UnavailableError
from octavo.engine.limits import Limits
from octavo.engine.request import Request
from octavo.replicas.process import wire
from octavo.replicas.serve import ray_internals
from octavo.replicas.serve.handles import LOSSES, calling, cause_of

_LARGE_REQUEST_BYTES = 2**20
_LARGE_REQUESTS = ThreadPoolExecutor(1)  # or one call would use up the threads of all others
_TIMEOUTS_UNTIL_REPLACED = 4  # Serve's three health checks, and one to spare


class ReplicaPool:
    """A call that fails raises `NoReplicaError` if no engine took it, else `ReplicaLostError`."""

    def __init__(
        self, handle: DeploymentHandle, replica_set: ReplicaSet, config: ModelConfig, gateway: str
    ) -> None:
        self.replica_set = replica_set
        self._gateway = gateway
        self._handle = handle
        self._generate = ray_internals.streaming_handle(handle, "generate")
        self._feed = ray_internals.streaming_handle(handle, "feed")
        self._feeds = Feeds(self._read_feed)
        self._may_be_empty = config.min_replicas == 0
        engine = config.engine_config()
        self._block_size = engine.block_size
        self._silence_timeout_s = config.silence_timeout_s
        # An engine finishes its step first, and gives up on that after its own timeout.
        self._control_timeout_s = engine.stall_timeout_s + config.silence_timeout_s
        self._silence = SilenceWatch(config.silence_timeout_s)
        # A trainer's pause waits for the requests that a replica has taken, so they must stay.
        self._mover = Mover(replica_set.policy, self._silence, enabled=not config.enable_rl)

    async def limits(self, timeout_s: float) -> Limits:
        """Asks a replica, which starts one if the model is scaled to zero."""
        try:
            with calling(self._handle.status) as response:
                async with asyncio.timeout(min(timeout_s, self._silence_timeout_s)):
                    heartbeat, _ = wire.unpack(await response)
        except DeploymentUnavailableError as error:
            raise _translated(error, is_accepted=False) from None
        except (*LOSSES, EngineError) as error:
            raise NoReplicaError from error
        limits: Limits = heartbeat.limits
        return limits

    async def control(self, command: Command) -> Reply:
        """Sends it to every running replica. If one fails, the others still carry it out."""
        addressed = set(self.replica_set.live)
        if self._may_be_empty and not addressed:
            return Reply([])
        try:
            broadcast = Context().run(self._handle.broadcast, "control", wire.pack(command))
            async with asyncio.timeout(self._control_timeout_s):
                results = await broadcast.results_async(return_exceptions=True)
        except LOSSES as error:
            raise UnavailableError(f"not every replica answered {command!r}") from error
        ranks = []
        for result in results:
            if isinstance(result, Exception):
                cause = _translated(result, is_accepted=True)
                raise UnavailableError(f"a replica did not carry out {command!r}: {cause!r}")
            ranks += wire.unpack(result).ranks
        # Serve silently skips a replica that it cannot reach at the moment.
        missed = addressed.intersection(self.replica_set.live) - {rank.replica for rank in ranks}
        if missed:
            raise UnavailableError(f"{command!r} did not reach the replica {min(missed)}")
        return Reply(ranks)

    def generate(
        self,
        request: Request,
        timeout_s: float,
        destination: str | None = None,
        send_slots: asyncio.Semaphore | None = None,
    ) -> AsyncGenerator[Progress, None]:
        """Waits up to `timeout_s` to be routed. Closing this aborts the request.

        It holds one of its call's `send_slots` until a replica has acknowledged it.
        """
        acknowledge = send_slots is not None
        messages = self._exchange(request, timeout_s, destination, acknowledge)
        return messages if send_slots is None else self._in_a_slot(messages, send_slots)

    async def _in_a_slot(
        self, messages: AsyncGenerator[Progress, None], send_slots: asyncio.Semaphore
    ) -> AsyncGenerator[Progress, None]:
        async with aclosing(messages), AsyncExitStack() as place:
            await place.enter_async_context(send_slots)
            async for progress in messages:
                await place.aclose()
                if progress.deltas:
                    yield progress

    async def _exchange(
        self, request: Request, timeout_s: float, destination: str | None, acknowledge: bool
    ) -> AsyncGenerator[Progress, None]:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout_s
        if request_bytes(request) > _LARGE_REQUEST_BYTES:
            routing, packed = await loop.run_in_executor(_LARGE_REQUESTS, self._prepare, request)
        else:
            routing, packed = self._prepare(request)
        routing.destination = destination
        policy = self.replica_set.policy
        joiner = wire.Joiner()
        try:
            with (
                self._feeds.inbox() as inbox,
                self._mover.watching(),
                calling(
                    self._generate,
                    packed,
                    self._gateway,
                    inbox.stream_id,
                    acknowledge,
                    routing=routing,
                ) as response,
            ):
                while piece := await self._silence.receive(anext(response, b""), routing, deadline):
                    progress: Progress | None = joiner.feed(piece)
                    if progress is None:
                        continue
                    if progress.deltas:
                        policy.prompt_done(routing, progress.num_steps)
                    if progress.deltas or acknowledge:
                        yield progress
                    if progress.feed is not None:
                        self._feeds.move(inbox, progress.feed)
                        while deltas := await inbox.receive():
                            yield Progress(progress.replica, progress.num_steps, deltas)
                    elif progress.deltas and progress.deltas[-1].finish_reason is None:
                        self._feeds.consider(progress.replica)
        except RequestMovedError:
            raise
        except TimeoutError:
            if routing.is_sent:
                policy.suspect(routing.replica, _TIMEOUTS_UNTIL_REPLACED * self._silence_timeout_s)
            if not routing.is_accepted:
                raise NoReplicaError from None
            raise ReplicaLostError("the replica fell silent") from None
        except (*LOSSES, EngineError, InvalidRequestError) as error:
            translated = _translated(error, routing.is_accepted)
            if routing.is_sent and isinstance(translated, NoReplicaError | ReplicaLostError):
                policy.suspect(routing.replica)
            raise translated from None
        finally:
            policy.end(routing)

    async def _read_feed(self, replica: str, name: str) -> AsyncGenerator[FeedMessage, None]:
        routing = Addressed(replica)
        with calling(self._feed, self._gateway, name, replica=replica) as response:
            while packed := await self._silence.receive(anext(response, b""), routing, math.inf):
                yield wire.unpack(packed)

    def _prepare(self, request: Request) -> tuple[RoutingInfo, bytes]:
        return RoutingInfo(request, self._block_size), wire.pack(request)


def _translated(error: Exception, is_accepted: bool) -> Exception:
    if isinstance(error, DeploymentUnavailableError):
        return NonRetryableError("this model's replicas fail to start; `serve status` says why")
    if not is_accepted:
        return NoReplicaError()
    cause = cause_of(error)
    match cause:
        case EngineLostError(accepted=False):
            return NoReplicaError()
        case EngineLostError():
            return ReplicaLostError(str(cause))
        case InvalidRequestError():  # this replica's cache may be smaller than the one checked
            return cause
        case NoReplicaError() | ReplicaLostError():
            return cause
        case RayError() | RayServeException() | RpcError():
            return ReplicaLostError(f"the replica was lost ({type(cause).__name__})")
    return EngineError(f"the replica failed this request: {cause!r}")
