"""One model as the protocols see it: a name, a way to build requests, and a way to run them."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import partial
from weakref import WeakSet

from octavo.calls.errors import NoReplicaError, OverloadedError
from octavo.calls.generation import Generation, output_too_large
from octavo.calls.progress import Progress
from octavo.calls.prompts import RequestBuilder
from octavo.cluster.config.options import ModelConfig
from octavo.cluster.gateway.admission import Admission
from octavo.cluster.gateway.failover import Deadline, with_failover
from octavo.cluster.gateway.lora_registry import LoraRegistry
from octavo.cluster.gateway.metrics import Metrics, RequestRecord
from octavo.cluster.gateway.replica_pool import ReplicaPool
from octavo.engine.limits import Limits
from octavo.engine.request import Request
from octavo.replicas.serve.adapter_store import AdapterStore
from octavo.text.tokenizer import Tokenizer

# A call's requests that are on their way to a replica at once. gRPC serves all of a process's
# calls from one queue of events, so a thousand at once would make every caller wait for seconds.
_WINDOW = 8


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
        self._config = config
        self._engine = config.engine_config()
        self._pool = pool
        self._metrics = metrics.of_model(self.name)
        self._num_gateways = num_gateways
        self._admission = Admission()
        self._generations: WeakSet[Generation] = WeakSet()
        self._waits_for_limits: WeakSet[asyncio.Task[Limits]] = WeakSet()
        self._failure: Exception | None = None
        self._seed: int | str | None = self._engine.seed
        if self._seed is not None and num_gateways > 1:  # or all would draw the same samples
            self._seed = f"{self._seed} {metrics.gateway}"
        self._builder: RequestBuilder | None = None

    @property
    def is_available(self) -> bool:
        """A model that is scaled to zero will start for the next request."""
        return bool(self.replica_set.live) or self._config.min_replicas == 0

    async def max_model_len(self) -> int | None:
        limits = self._known_limits() or (
            await self._ask_limits() if self.replica_set.live else None
        )
        return limits.max_model_len if limits else self._engine.max_model_len

    async def request_builder(self) -> RequestBuilder:
        limits = self._known_limits() or await self._ask_limits()
        self._builder = self._builder or RequestBuilder(self.tokenizer, limits, self._seed)
        self._builder.limits = limits
        return self._builder

    def check_room(self, num_requests: int) -> None:
        """Call this before tokenizing, so that a refusal is quick. `start` checks again."""
        seats = len(self.replica_set.live) * self._engine.max_num_seqs
        capacity = (seats + self._config.max_queued_requests) / self._num_gateways
        if wait_s := self._admission.wait_s(num_requests, capacity):
            self._metrics.rejected.inc()
            message = f"the queue of {self.name!r} is full; try again in {wait_s} s"
            raise OverloadedError(message, wait_s)

    def start(self, requests: list[Request], prompt_output: Mapping[str, int]) -> Generation:
        """`prompt_output` is the bytes of output that are known already, by the field that asks."""
        if self._failure is not None:
            raise self._failure
        max_bytes = self._config.max_output_bytes
        if (prompt_bytes := sum(prompt_output.values())) > max_bytes:
            raise output_too_large(max(prompt_output, key=prompt_output.__getitem__), max_bytes)
        self.check_room(len(requests))
        self._admission.enter(len(requests))
        window = asyncio.Semaphore(_WINDOW) if len(requests) > _WINDOW else None
        arrival = time.monotonic()
        streams = [self._run(request, window, arrival) for request in requests]
        generation = Generation(
            streams, max_bytes, prompt_bytes, self._max_started, on_end=self._admission.leave
        )
        self._generations.add(generation)
        return generation

    def fail_all_calls(self, error: Exception) -> None:
        """Those that run, and those that have yet to start."""
        self._failure = error
        for generation in self._generations:
            generation.fail(error)
        for waiting in self._waits_for_limits:
            waiting.cancel()

    def _max_started(self) -> int:
        """Of one call's requests: enough to fill every engine, and as many waiting behind them."""
        return 2 * max(len(self.replica_set.live), 1) * self._engine.max_num_seqs

    def _known_limits(self) -> Limits | None:
        """Only a running engine knows them, and they may change in a rolling update."""
        if newest := next(reversed(self.replica_set.heartbeats.values()), None):
            return newest.limits
        return self._builder.limits if self._builder else None

    async def _ask_limits(self) -> Limits:
        waiting = asyncio.create_task(self._wait_for_limits())
        self._waits_for_limits.add(waiting)
        self._admission.enter(1)
        try:
            return await waiting
        except asyncio.CancelledError:
            if self._failure is None:
                raise
            raise self._failure from None
        finally:
            self._admission.leave()

    async def _wait_for_limits(self) -> Limits:
        deadline = Deadline(self._config.replica_wait_s)
        while True:
            try:
                return await self._pool.limits(deadline.remaining_s)
            except NoReplicaError:
                await deadline.pause()

    async def _run(
        self, request: Request, window: asyncio.Semaphore | None, arrival: float
    ) -> AsyncGenerator[Progress, None]:
        with RequestRecord(request, self._metrics, arrival) as record:
            stream = with_failover(
                partial(self._pool.generate, window=window),
                request,
                max_failovers=self._config.max_failovers,
                wait_s=self._config.replica_wait_s,
                on_failover=record.failed_over,
            )
            async with aclosing(stream):
                async for progress in stream:
                    record.add(progress)
                    yield progress
