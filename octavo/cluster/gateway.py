"""The deployment that clients reach. It tokenizes once, so routers and replicas see token ids."""

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from octavo.cluster.config import ModelConfig, ServeConfig
from octavo.cluster.http.app import create_app
from octavo.cluster.metrics import Metrics
from octavo.cluster.peers import Peers
from octavo.cluster.replica_pool import ReplicaPool
from octavo.cluster.routing.fleet import fleet_of
from octavo.cluster.served_model import ServedModel
from octavo.replicas.tokenizer import load_tokenizer_without_torch


@serve.ingress()
class Gateway:
    def __init__(self, config: ServeConfig, *handles: DeploymentHandle) -> None:
        """Takes one handle per model."""
        context = serve.get_replica_context()
        name = context.replica_id.unique_id
        self._config = config
        self._metrics = Metrics(name)
        self._models = list(map(self._connect, config.models, handles))
        self._fleets = {model.name: model.fleet for model in self._models}
        self._peers = None
        if config.gateways > 1:
            self._peers = Peers(context.app_name, name, self._fleets, self._metrics)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._models, self._metrics_text)

    def _connect(self, model: ModelConfig, handle: DeploymentHandle) -> ServedModel:
        engine, fleet = model.engine_config(), fleet_of(handle.deployment_name)
        fleet.policy.strategy = model.routing
        if model.routing == "prefix" and not engine.enable_prefix_caching:
            fleet.policy.strategy = "least_loaded"
        handle._init()  # starts the router now: health and metrics come from what it hears
        pool = ReplicaPool(handle, fleet, engine)
        tokenizer = load_tokenizer_without_torch(engine)
        return ServedModel(model, tokenizer, pool, self._metrics, self._config.gateways)

    def _metrics_text(self) -> bytes:
        peers = self._peers.metrics_texts if self._peers else ()
        return self._metrics.cluster_text(self._fleets, peers)
