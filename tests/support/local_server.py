"""The real routes over a real engine process, without Ray, for tests of the protocol."""

import asyncio
import socket
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2 as httpx
import openai

from octavo.calls.catalog import Catalog
from octavo.calls.progress import Progress
from octavo.cluster.config.options import ServeConfig
from octavo.cluster.gateway.http_server import HttpServer
from octavo.cluster.gateway.metrics import Metrics
from octavo.cluster.gateway.served_model import ServedModel
from octavo.cluster.local.listener import Listener
from octavo.cluster.rl.control import ClusterControl
from octavo.cluster.rl.coordinator import Coordinator
from octavo.cluster.rl.fetcher import Fetcher
from octavo.cluster.rl.reconciler import Reconciler
from octavo.cluster.rl.store import CheckpointStore
from octavo.cluster.routing.replica_set import ReplicaSet
from octavo.protocols.app import create_app
from octavo.protocols.kserve.server import start_server
from octavo.protocols.kserve.service import InferenceService
from octavo.protocols.kserve.stops import Stops
from octavo.replicas.process import wire
from octavo.replicas.process.client import EngineClient
from octavo.replicas.serve.adapter_store import AdapterStore
from octavo.text.tokenizer import load_tokenizer
from tests.support.forking import forked_children


class LocalPool:
    def __init__(self, client, adapters):
        self._client = client
        self._adapters = adapters
        self.replica_set = ReplicaSet()
        self.replica_set.update({"local": {"heartbeat": wire.pack(client.heartbeat)}})

    async def limits(self, timeout_s):
        return self._client.limits

    async def control(self, command):
        return await self._client.control(command)

    async def generate(self, request, timeout_s, destination, send_slots):
        if request.adapter is not None:
            request = replace(request, adapter=self._adapters.with_weights(request.adapter))
        with self._client.submit(request) as stream:
            async for deltas in stream:
                *_, progress = map(wire.Joiner().feed, wire.split(Progress.local(deltas)))
                yield progress


class DirectLink:
    def __init__(self, coordinator):
        self.coordinator = coordinator

    async def call(self, method, *arguments, timeout_s=None):
        return await getattr(self.coordinator, method)(*arguments)


@contextmanager
def local_server(model, serving=None, **options):
    """Yields an OpenAI client, with the server's `engine`. The model is served as "m"."""
    options = {name: str(v) if isinstance(v, Path) else v for name, v in options.items()}
    settings = {"model": str(model), "served_model_name": "m", **(serving or {})}
    whole = ServeConfig.parse(settings | {"engine": {"dtype": "float32", **options}})
    [config] = whole.models
    with forked_children():
        engine = EngineClient(config.engine_config(), load_tokenizer(config.engine_config()))
    metrics = Metrics("local")
    adapters = AdapterStore({}, config.engine_config().max_lora_bytes)
    pool = LocalPool(engine, adapters)
    served = ServedModel(config, engine.tokenizer, pool, adapters, metrics)
    catalog = Catalog([served])
    app = create_app(catalog, whole, lambda: metrics.cluster_text({"m": served.replica_set}, ()))
    servers = []
    started = threading.Event()

    async def serve(listener):
        if config.enable_rl:
            link = DirectLink(Coordinator(CheckpointStore(Path(scratch), "node"), lease_s=60))
            served.control = ClusterControl(link, "another node", pool, served.wait_for_replica)
            await Reconciler(
                engine, link, "local", 60, Fetcher(link, "node", Path(scratch))
            ).wait_until_current()
        service = InferenceService(catalog, Stops(lambda _: None))
        grpc = whole.grpc_port and await start_server(service, whole)
        servers.append(HttpServer(app, Listener(listener, None, None), "octavo"))
        started.set()
        await servers[0].task
        if grpc:
            await grpc.stop(0)

    with socket.create_server(("127.0.0.1", 0)) as listener, TemporaryDirectory() as scratch:
        thread = threading.Thread(target=asyncio.run, args=(serve(listener),))
        thread.start()
        try:
            assert started.wait(60)
            with client_for(listener.getsockname()[1]) as client:
                client.engine = engine
                client.pool = pool
                client.scratch = Path(scratch)
                yield client
        finally:
            servers[0].stop_listening()
            thread.join()
            engine.close()


def client_for(port, kind=openai.OpenAI, key="unused"):
    return kind(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0)


def http_for(client):
    """For what an OpenAI client cannot send, to the same server."""
    headers = {"Authorization": f"Bearer {client.api_key}"}
    base_url = str(client.base_url).removesuffix("v1/")
    return httpx.Client(base_url=base_url, headers=headers, timeout=60)
