"""One engine as a Ray Serve replica. Requests arrive tokenized, and leave with their text."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from typing import Any

from ray import serve

from octavo.engine.config import EngineConfig
from octavo.engine.errors import EngineError
from octavo.engine.request import Request
from octavo.replicas import wire
from octavo.replicas.adapter_store import AdapterStore, RayStorage
from octavo.replicas.engine_client import EngineClient, RequestStream
from octavo.replicas.lora import load_adapter
from octavo.replicas.placement import sharing_host_memory
from octavo.replicas.tokenizer import load_tokenizer_without_torch

logger = logging.getLogger("ray.serve")

# Each chunk takes a millisecond from the cores of a CPU engine, so a busy one sends fewer.
_PAUSE_PER_STREAM_S, _LONGEST_PAUSE_S = 0.01, 0.2


class Replica:
    """The engine's processes inherit this actor's GPUs and its share of the cores from Ray."""

    def __init__(self, config: EngineConfig, cpus: float, lora_modules: dict[str, str]) -> None:
        config = sharing_host_memory(config, cpus)
        context = serve.get_replica_context()
        self._name = context.replica_id.unique_id
        self._store = AdapterStore(
            RayStorage(context.app_name, context.deployment), config.max_lora_bytes
        )
        self._fetching = asyncio.Lock()
        self._keepalive_s = config.stall_timeout_s / 4
        self._client = EngineClient(config, load_tokenizer_without_torch(config))
        for name, path in lora_modules.items():  # only an engine knows whether they fit
            label = f"the adapter {name!r}"
            self._client.limits.check_adapter(label, load_adapter(path, label))
        if os.environ.get("CUDA_VISIBLE_DEVICES") and self._client.heartbeat.on_cpu:
            logger.warning("This replica holds GPUs, but runs on the CPU: torch sees none of them.")

    async def generate(self, request: bytes, ticket: Any = None) -> AsyncIterator[bytes]:
        """Yields `Progress`, without deltas if there are none for long: silence means a loss.

        The ticket is for the router, and arrives empty.
        """
        with await self._submit(wire.unpack(request)) as stream:
            while not stream.exhausted:
                try:
                    async with asyncio.timeout(self._keepalive_s):
                        deltas = await anext(stream)
                except TimeoutError:
                    deltas = []
                yield wire.pack(wire.Progress(self._name, self._client.stats.num_steps, deltas))
                if (
                    self._client.heartbeat.on_cpu
                    and (running := self._client.stats.num_running) > 2
                ):
                    await stream.gather(min(running * _PAUSE_PER_STREAM_S, _LONGEST_PAUSE_S))

    async def status(self) -> bytes:
        """The latest `Heartbeat`, and the `Stats` of the latest step."""
        await self.check_health()
        return wire.pack((self._client.heartbeat, self._client.stats))

    async def check_health(self) -> None:
        if self._client.failure is not None:
            raise EngineError(self._client.failure)

    async def record_routing_stats(self) -> dict[str, bytes | None]:
        healthy = self._client.failure is None
        return {"heartbeat": wire.pack(self._client.heartbeat) if healthy else None}

    async def record_autoscaling_stats(self) -> dict[str, float]:
        heartbeat = self._client.heartbeat
        return {"queued_tokens": heartbeat.queued_tokens, "kv_usage": heartbeat.kv_usage}

    async def _submit(self, request: Request) -> RequestStream:
        """An adapter comes without its weights. A burst that needs new ones fetches them once."""
        client, adapter = self._client, request.adapter
        if adapter is None or adapter in client.adapters:
            return client.submit(request)
        async with self._fetching:
            if adapter not in client.adapters:
                request.adapter = await asyncio.to_thread(self._store.with_weights, adapter)
            return client.submit(request)

    def __del__(self) -> None:
        if hasattr(self, "_client"):
            self._client.close()
