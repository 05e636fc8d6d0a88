"""One model behind a gateway. It implements `Model`, over a pool of replicas."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from uuid import uuid4
from weakref import WeakSet

from octavo.calls.async_loop import RunningCall
from octavo.calls.call import Call, OutputCap
from octavo.calls.errors import NoReplicaError, OverloadedError
from octavo.calls.model import TrainerControl
from octavo.calls.prompts import RequestBuilder
from octavo.cluster.config.options import ModelConfig
from octavo.cluster.gateway.admission import Admission
from octavo.cluster.gateway.failover import Deadline, Failover
from octavo.cluster.gateway.lora_registry import LoraRegistry
from octavo.cluster.gateway.metrics import Metrics, RequestRecord
from octavo.cluster.gateway.replica_pool import ReplicaPool
from octavo.engine.limits import Limits
from octavo.engine.request import Request
from octavo.replicas.serve.adapter_store import AdapterStore
from octavo.text.tokenizer import Tokenizer

# A call's requests that are on their way to a replica at once. gRPC serves all of a process's
# calls from one queue of events, so a thousand at once would make every caller wait for seconds.
_MAX_UNACKNOWLEDGED = 8


class ServedModel:
    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer | None,
        pool: ReplicaPool,
        adapters: AdapterStore,
        metrics: Metrics,
        num_gateways: int = 1,
    ) -> None:
        self.name = config.name
        self.tokenizer = tokenizer
        if tokenizer is not None and (template := config.read_chat_template()):
            tokenizer.pretrained.chat_template = template
        self.replica_set = pool.replica_set
        self.loras = LoraRegistry(config, adapters)
        self.logprobs_mode = config.logprobs_mode
        self.control: TrainerControl | None = None
        self._config = config
        self.engine_config = config.engine_config()
        self._pool = pool
        self._metrics = metrics.of_model(self.name)
        self._num_gateways = num_gateways
        self._admission = Admission()
        self._metrics.in_flight.set_function(lambda: self._admission.num_in_flight)
        self._metrics.callers.set_function(lambda: self._admission.num_callers)
        self._running_calls: WeakSet[RunningCall] = WeakSet()
        self._waits_for_limits: WeakSet[asyncio.Task[Limits]] = WeakSet()
        self._failure: Exception | None = None
        self._seed: int | str | None = self.engine_config.seed
        if self._seed is not None and num_gateways > 1:  # or all would draw the same samples
            self._seed = f"{self._seed} {metrics.gateway}"
        self._builder: RequestBuilder | None = None

    @property
    def is_available(self) -> bool:
        """A model that is scaled to zero will start for the next request."""
        return bool(self.replica_set.live) or self._config.min_replicas == 0

    async def max_model_len(self) -> int | None:
        limits = self._known_limits()
        if limits is None and self.replica_set.live:
            limits = await self._ask_limits()
        return self.engine_config.max_model_len if limits is None else limits.max_model_len

    async def request_builder(self) -> RequestBuilder:
        limits = self._known_limits() or await self._ask_limits()
        if self._builder is None:
            self._builder = RequestBuilder(self.tokenizer, limits, self._seed)
        self._builder.limits = limits
        return self._builder

    async def wait_for_replica(self) -> None:
        """Starts one, if the model is scaled to zero."""
        await self._ask_limits()

    def check_room(self, caller: str, num_requests: int) -> None:
        max_running = len(self.replica_set.live) * self.engine_config.max_num_seqs
        capacity = (max_running + self._config.max_queued_requests) / self._num_gateways
        wait_s = self._admission.wait_s(caller, num_requests, capacity)
        if wait_s:
            self._metrics.rejected.inc()
            message = f"the queue of {self.name!r} is full; try again in {wait_s} s"
            raise OverloadedError(message, wait_s)

    def start(self, requests: list[Request], prompt_output: Mapping[str, int]) -> RunningCall:
        if self._failure is not None:
            raise self._failure
        call = Call(requests, OutputCap(self._config.max_output_bytes, prompt_output))
        caller = requests[0].caller if requests else ""
        if requests:
            self.check_room(caller, len(requests))
            self._admission.enter(caller, len(requests))
        send_slots = None
        if len(requests) > _MAX_UNACKNOWLEDGED:
            send_slots = asyncio.Semaphore(_MAX_UNACKNOWLEDGED)
        running = RunningCall(
            call,
            partial(self._open_sender, send_slots=send_slots, arrival=time.monotonic()),
            max_running=self._max_running_per_call,
            on_request_end=partial(self._admission.leave, caller),
        )
        self._running_calls.add(running)
        return running

    def fail_all_calls(self, error: Exception) -> None:
        """Those that run, and those that have yet to start."""
        self._failure = error
        for running in self._running_calls:
            running.fail(error)
        for waiting in self._waits_for_limits:
            waiting.cancel()

    @contextmanager
    def _open_sender(
        self, request: Request, send_slots: asyncio.Semaphore | None, arrival: float
    ) -> Iterator[Failover]:
        with RequestRecord(request, self._metrics, arrival) as record:
            yield Failover(
                partial(self._pool.generate, send_slots=send_slots),
                max_failovers=self._config.max_failovers,
                wait_s=self._config.replica_wait_s,
                on_progress=record.add,
                on_failover=record.failed_over,
                on_move=self._metrics.moved.inc,
            )

    def _max_running_per_call(self) -> int:
        """Enough requests to fill every engine, and as many waiting behind them."""
        num_replicas = max(len(self.replica_set.live), 1)
        return 2 * num_replicas * self.engine_config.max_num_seqs

    def _known_limits(self) -> Limits | None:
        """Only a running engine knows them, and they may change in a rolling update."""
        newest = next(reversed(self.replica_set.heartbeats.values()), None)
        if newest is not None:
            return newest.limits
        return None if self._builder is None else self._builder.limits

    async def _ask_limits(self) -> Limits:
        """The caller holds a place in the queue meanwhile, and `fail_all_calls` reaches it."""
        waiting = asyncio.create_task(self._wait_for_limits())
        self._waits_for_limits.add(waiting)
        place = uuid4().hex  # each counts as a caller, or all together would make room for more
        self._admission.enter(place, 1)
        try:
            return await waiting
        except asyncio.CancelledError:
            if self._failure is None:
                raise
            raise self._failure from None
        finally:
            self._admission.leave(place)

    async def _wait_for_limits(self) -> Limits:
        deadline = Deadline(self._config.replica_wait_s)
        while True:
            try:
                return await self._pool.limits(deadline.remaining_s)
            except NoReplicaError:
                await deadline.pause()
