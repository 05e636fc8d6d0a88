"""The deployment that clients reach. It tokenizes once, so routers and replicas see token ids."""

import asyncio

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from octavo.cluster.catalog import Catalog
from octavo.cluster.config import ModelConfig, ServeConfig
from octavo.cluster.http.app import create_app
from octavo.cluster.kserve.stops import Stops
from octavo.cluster.metrics import Metrics
from octavo.cluster.peers import Peers
from octavo.cluster.replica_pool import ReplicaPool
from octavo.cluster.routing.fleet import fleet_of
from octavo.cluster.served_model import ServedModel
from octavo.replicas.adapter_store import AdapterStore, RayStorage
from octavo.replicas.tokenizer import load_tokenizer_without_torch


@serve.ingress()
class Gateway:
    async def __init__(self, config: ServeConfig, *handles: DeploymentHandle) -> None:  # type: ignore[misc]
        """Takes one handle per model."""
        context = serve.get_replica_context()
        name = context.replica_id.unique_id
        self._config = config
        self._metrics = Metrics(name)
        models = list(map(self._connect, config.models, handles))
        self._catalog = Catalog(models)
        self._fleets = {model.name: model.fleet for model in models}
        self._peers = None
        stops = Stops(self._announce_stop)
        if config.gateways > 1:
            loop = asyncio.get_running_loop()

            def on_stop(request_id: str) -> None:
                loop.call_soon_threadsafe(stops.stop_all, request_id)

            self._peers = Peers(context.app_name, name, self._fleets, self._metrics, on_stop)
        if config.grpc_port is not None:
            from octavo.cluster.kserve.server import start_server
            from octavo.cluster.kserve.service import InferenceService

            self._grpc = await start_server(InferenceService(self._catalog, stops), config)

    async def __del__(self) -> None:
        """Serve drains only the requests that it has seen."""
        if hasattr(self, "_grpc"):
            await self._grpc.stop(max(model.drain_timeout_s for model in self._config.models))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._catalog, self._config, self._metrics_text)

    def _announce_stop(self, request_id: str) -> None:
        if self._peers is not None:
            self._peers.announce_stop(request_id)

    def _connect(self, model: ModelConfig, handle: DeploymentHandle) -> ServedModel:
        engine, fleet = model.engine_config(), fleet_of(handle.deployment_name)
        fleet.policy.strategy = model.routing
        if model.routing == "prefix" and not engine.enable_prefix_caching:
            fleet.policy.strategy = "least_loaded"
        handle._init()  # starts the router now: health and metrics come from what it hears
        pool = ReplicaPool(handle, fleet, engine)
        tokenizer = load_tokenizer_without_torch(engine)
        storage = RayStorage(handle.app_name, handle.deployment_name)
        adapters = AdapterStore(storage, engine.max_lora_bytes)
        return ServedModel(model, tokenizer, pool, adapters, self._metrics, self._config.gateways)

    def _metrics_text(self) -> bytes:
        peers = self._peers.metrics_texts if self._peers else ()
        return self._metrics.cluster_text(self._fleets, peers)
