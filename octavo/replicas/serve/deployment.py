"""One engine as a Ray Serve replica. Requests arrive tokenized, and leave with their text."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from ray import serve

from octavo.calls.lora import load_adapter
from octavo.calls.progress import Progress
from octavo.engine.adapters import Adapter
from octavo.engine.commands import Reply
from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError, EngineError
from octavo.engine.loading import source
from octavo.engine.request import Delta, Request
from octavo.replicas.process import wire
from octavo.replicas.process.client import EngineClient
from octavo.replicas.process.request_stream import RequestStream
from octavo.replicas.serve.adapter_store import AdapterStore, shared_storage
from octavo.replicas.serve.feed import DELTAS_PER_MESSAGE, Feed
from octavo.replicas.serve.launchers import OtherNodes
from octavo.replicas.serve.placement import Placement, sharing_host_memory
from octavo.text.tokenizer import load_tokenizer, torch_hidden

logger = logging.getLogger("ray.serve")

# Relaying a chunk takes time from the cores of a CPU engine, so a busy one sends fewer.
_PAUSE_PER_STREAM_S = 0.01
_LONGEST_PAUSE_S = 0.2
_KEEPALIVES_PER_TIMEOUT = 5


class Replica:
    """The engine's processes inherit this actor's GPUs and its share of the cores from Ray."""

    def __init__(
        self,
        config: EngineConfig,
        *,
        fingerprint: str | None,
        cpus: float,
        lora_modules: dict[str, str],
        silence_timeout_s: float,
        placement: Placement | None = None,
    ) -> None:
        if fingerprint and source.fingerprint(config.model) not in (fingerprint, None):
            raise ConfigError(
                f"the checkpoint in {config.model} is not the one that was deployed. Restart"
                " `octavo serve`, or deploy again with another engine.revision."
            )
        hosts = None
        if placement is not None and placement.num_nodes > 1:
            self._other_nodes = OtherNodes(config, placement, silence_timeout_s)
            hosts = self._other_nodes.launch()
        config = sharing_host_memory(config, cpus)
        context = serve.get_replica_context()
        self._name = context.replica_id.unique_id
        self._store = AdapterStore(
            shared_storage(context.app_name, context.deployment), config.max_lora_bytes
        )
        self._fetches: dict[str, asyncio.Task[Adapter]] = {}  # by digest
        self._keepalive_s = silence_timeout_s / _KEEPALIVES_PER_TIMEOUT
        self._last_sent: dict[str, float] = {}  # by gateway
        self._feeds: dict[str, Feed] = {}  # by gateway
        with torch_hidden():
            self._client = EngineClient(config, load_tokenizer(config), hosts)
        for name, path in lora_modules.items():  # only an engine knows whether they fit
            label = f"the adapter {name!r}"
            self._client.limits.check_adapter(label, load_adapter(path, label))
        if os.environ.get("CUDA_VISIBLE_DEVICES") and self._client.heartbeat.on_cpu:
            logger.warning("This replica holds GPUs, but runs on the CPU: torch sees none of them.")

    async def generate(
        self,
        packed: bytes,
        gateway: str,
        stream_id: str,
        acknowledge: bool = False,
        routing: Any = None,
    ) -> AsyncIterator[bytes]:
        """Yields `Progress` in pieces. The routing info is for the router, and arrives empty.

        Keepalives come from this process, so they go on however long the engine's step takes.
        """
        client = self._client
        request: Request = wire.unpack(packed)
        self.check_may_serve(request)
        if acknowledge:
            yield wire.pack(Progress(self._name, client.stats.num_steps, []))
        text = None
        if request.resumed:
            replay = asyncio.create_task(asyncio.to_thread(client.text_stream, request))
            async for piece in self._keepalives(gateway, request, until=replay):
                yield piece
            text = replay.result()
        if request.adapter is not None and request.adapter not in client.adapters:
            fetch = self._fetch(request.adapter)
            async for piece in self._keepalives(gateway, request, until=fetch):
                yield piece
            request.adapter = fetch.result()
        with client.submit(request, text) as stream:
            while not stream.exhausted:
                try:
                    async with asyncio.timeout(self._keepalive_s):
                        deltas = await anext(stream)
                except TimeoutError:
                    deltas = []
                feed = self._feed_for(gateway, request, stream) if deltas else None
                if feed is not None:
                    with feed.carrying(stream_id, stream) as released:
                        for piece in self._messages(gateway, request, deltas, feed.name):
                            yield piece
                        await released.wait()
                    continue
                for piece in self._messages(gateway, request, deltas):
                    yield piece
                if deltas and self._pause_s():
                    await stream.gather(self._pause_s())

    def check_may_serve(self, request: Request) -> None:
        """A replica whose weights can change may be behind the others."""

    async def feed(self, gateway: str, name: str, *, replica: str) -> AsyncIterator[bytes]:
        """Yields `FeedMessage`s. The router reads `replica`; if it has gone, it picks another."""
        if replica != self._name:
            return
        feed = Feed(name, self._keepalive_s, self._pause_s)
        self._feeds[gateway] = feed
        try:
            async with aclosing(feed.messages()) as messages:
                async for message in messages:
                    yield wire.pack(message)
        finally:
            if self._feeds.get(gateway) is feed:
                del self._feeds[gateway]

    async def control(self, packed: bytes) -> bytes:
        """From a `Command` to its `Reply`."""
        reply = await self._client.control(wire.unpack(packed))
        return wire.pack(Reply([replace(rank, replica=self._name) for rank in reply.ranks]))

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
        load = {"queued_tokens": heartbeat.queued_tokens, "kv_usage": heartbeat.kv_usage}
        return load | {"feeds": len(self._feeds)}

    def _feed_for(self, gateway: str, request: Request, stream: RequestStream) -> Feed | None:
        """Logits would hold up the other requests' tokens, and beams must arrive together."""
        if stream.is_over or request.params.return_logits or request.params.beam_width:
            return None
        return self._feeds.get(gateway)

    def _pause_s(self) -> float:
        num_running = self._client.stats.num_running
        if not self._client.heartbeat.on_cpu or num_running <= 2:
            return 0
        return min(num_running * _PAUSE_PER_STREAM_S, _LONGEST_PAUSE_S)

    async def _keepalives(
        self, gateway: str, request: Request, until: asyncio.Task[Any]
    ) -> AsyncIterator[bytes]:
        while not until.done():
            await asyncio.wait([until], timeout=self._keepalive_s)
            for piece in self._messages(gateway, request, []):
                yield piece

    def _messages(
        self, gateway: str, request: Request, deltas: list[Delta], feed: str | None = None
    ) -> Iterator[bytes]:
        """Without deltas, a keepalive. One per gateway is enough, whichever request it is for."""
        now = time.monotonic()
        heard_recently = now - self._last_sent.get(gateway, 0) < self._keepalive_s
        if not deltas and heard_recently:
            return
        self._last_sent[gateway] = now
        # A search cannot resume with only some of its beams delivered.
        size = request.params.beam_width or DELTAS_PER_MESSAGE
        for start in range(0, max(len(deltas), 1), size):
            part = deltas[start : start + size]
            moves_to = feed if start + size >= len(deltas) else None
            num_steps = self._client.stats.num_steps
            yield from wire.split(Progress(self._name, num_steps, part, moves_to))

    def _fetch(self, adapter: Adapter) -> asyncio.Task[Adapter]:
        """An adapter comes without its weights. A burst that needs new ones fetches them once."""
        if adapter.digest not in self._fetches:
            task = asyncio.create_task(asyncio.to_thread(self._store.with_weights, adapter))
            task.add_done_callback(lambda _: self._fetches.pop(adapter.digest))
            self._fetches[adapter.digest] = task
        return self._fetches[adapter.digest]

    def __del__(self) -> None:
        if hasattr(self, "_client"):
            self._client.close()
