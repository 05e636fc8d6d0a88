"""The deployment that clients reach. It tokenizes once, so routers and replicas see token ids."""

import asyncio
import sys
import time
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from octavo.calls.catalog import Catalog
from octavo.calls.errors import DrainingError
from octavo.cluster.config.options import ModelConfig, ServeConfig
from octavo.cluster.gateway.backpressure import Backpressure
from octavo.cluster.gateway.http_server import HttpServer
from octavo.cluster.gateway.metrics import Metrics
from octavo.cluster.gateway.peers import Peers
from octavo.cluster.gateway.replica_pool import ReplicaPool
from octavo.cluster.gateway.served_model import ServedModel
from octavo.cluster.local.listener import offered_listener
from octavo.cluster.rl.control import ClusterControl
from octavo.cluster.rl.link import Link
from octavo.cluster.routing.replica_set import replica_set_of
from octavo.engine.commands import Command, Controllable, Reply
from octavo.protocols.app import create_app
from octavo.protocols.drain import Drain
from octavo.protocols.kserve.stops import Stops
from octavo.replicas.serve import ray_internals
from octavo.replicas.serve.adapter_store import AdapterStore, shared_storage
from octavo.text.tokenizer import load_tokenizer, torch_hidden

# While a thread works, the loop waits this long for the interpreter lock after each system call.
_SWITCH_INTERVAL_S = 0.0005
_FLUSH_S = 2  # for an error to reach a client, or a status to follow its last response


@serve.ingress()
class Gateway:
    async def __init__(  # type: ignore[misc]
        self,
        config: ServeConfig,
        *handles: DeploymentHandle,
        coordinators: dict[str, DeploymentHandle],
    ) -> None:
        """Takes one handle per model, and by name the coordinators of those with `enable_rl`."""
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        context = serve.get_replica_context()
        name = context.replica_id.unique_id
        self._config = config
        self._coordinators = coordinators
        self._metrics = Metrics(name)
        self._drain = Drain()
        self._pools: dict[str, Controllable] = {}  # by model
        self._models = list(map(self._connect, config.models, handles))
        self._catalog = Catalog(self._models)
        self._replica_sets = {model.name: model.replica_set for model in self._models}
        self._peers = None
        stops = Stops(self._announce_stop)
        if config.gateways > 1:
            loop = asyncio.get_running_loop()

            def on_stop(request_id: str) -> None:
                loop.call_soon_threadsafe(stops.stop_all, request_id)

            self._peers = Peers(context.app_name, name, self._replica_sets, self._metrics, on_stop)
        if config.grpc_port is not None:
            from octavo.protocols.kserve.server import start_server
            from octavo.protocols.kserve.service import InferenceService

            service = InferenceService(self._catalog, stops, self._drain)
            self._grpc = await start_server(service, config)
        self._app = create_app(self._catalog, config, self._metrics_text, self._drain)
        listener = offered_listener()
        if listener is None:
            self._app.add_middleware(Backpressure)
        else:
            self._http = HttpServer(self._app, listener, context.app_name)

    async def check_health(self) -> None:
        if hasattr(self, "_http") and self._http.task.done():
            self._http.task.result()

    async def control(self, model: str, command: Command) -> Reply:
        """Have every rank of every replica of a model carry out a command."""
        target = await self._catalog.find(model)
        return await self._pools[target.model.name].control(command)

    async def drain(self) -> float:
        """Refuse new calls and finish the running ones. Returns what is left of the period."""
        deadline = time.monotonic() + self._config.drain_timeout_s
        if not await self._drain.finish(self._config.drain_timeout_s):
            error = DrainingError("the server shut down before this call ended (drain_timeout_s)")
            for model in self._models:
                model.fail_all_calls(error)
            await self._drain.finish(_FLUSH_S)
        if hasattr(self, "_grpc"):
            await self._grpc.stop(_FLUSH_S)
        return deadline - time.monotonic()

    async def __del__(self) -> None:
        """Serve drains only the requests that it has seen."""
        # Stop listening now, so that new connections reach the gateways that share the ports.
        stopping: list[asyncio.Task[Any]] = []
        if hasattr(self, "_http"):
            self._http.stop_listening()
            stopping.append(self._http.task)
        if hasattr(self, "_grpc"):
            stopping.append(asyncio.create_task(self._grpc.stop(self._config.drain_timeout_s)))
        if stopping:
            await self.drain()
            await asyncio.wait(stopping, timeout=_FLUSH_S)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    def _announce_stop(self, request_id: str) -> None:
        if self._peers is not None:
            self._peers.announce_stop(request_id)

    def _connect(self, model: ModelConfig, handle: DeploymentHandle) -> ServedModel:
        engine = model.engine_config()
        replica_set = replica_set_of(handle.deployment_name)
        replica_set.policy.strategy = model.routing
        if model.routing == "prefix" and not engine.enable_prefix_caching:
            replica_set.policy.strategy = "least_loaded"
        ray_internals.start_router(handle)  # health and metrics come from what it hears
        pool = ReplicaPool(handle, replica_set, model, self._metrics.gateway)
        self._pools[model.name] = pool
        with torch_hidden():
            tokenizer = load_tokenizer(engine)
        storage = shared_storage(handle.app_name, handle.deployment_name)
        adapters = AdapterStore(storage, engine.max_lora_bytes)
        served = ServedModel(model, tokenizer, pool, adapters, self._metrics, self._config.gateways)
        if model.enable_rl:
            link = Link(self._coordinators[model.name])
            node_id = ray.get_runtime_context().get_node_id()
            served.control = ClusterControl(link, node_id, pool, served.wait_for_replica)
        return served

    def _metrics_text(self) -> bytes:
        peers = self._peers.metrics_texts if self._peers else ()
        return self._metrics.cluster_text(self._replica_sets, peers)
