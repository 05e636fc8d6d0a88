"""The real routes over a real engine process, without Ray, for tests of the protocol."""

import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import openai
import uvicorn

from octavo.cluster.config import ModelConfig
from octavo.cluster.http.app import create_app
from octavo.cluster.metrics import Metrics
from octavo.cluster.routing.fleet import Fleet
from octavo.cluster.served_model import ServedModel
from octavo.replicas import wire
from octavo.replicas.engine_client import EngineClient
from octavo.replicas.tokenizer import load_tokenizer


class LocalPool:
    def __init__(self, client):
        self._client = client
        self.fleet = Fleet()
        self.fleet.update({"local": {"heartbeat": wire.pack(client.heartbeat)}})

    async def generate(self, request, patience_s):
        with self._client.submit(request) as stream:
            async for deltas in stream:
                yield wire.unpack(wire.pack(wire.Progress("local", 0, deltas)))


@contextmanager
def local_server(model, serving=None, **options):
    """Yields an OpenAI client. The model is served as "m"."""
    options = {name: str(v) if isinstance(v, Path) else v for name, v in options.items()}
    settings = {"model": str(model), "served_model_name": "m", **(serving or {})}
    config = ModelConfig.parse(settings | {"engine": {"dtype": "float32", **options}})
    engine = EngineClient(config.engine_config(), load_tokenizer(config.engine_config()))
    metrics = Metrics("local")
    served = ServedModel(config, engine.tokenizer, LocalPool(engine), metrics)
    app = create_app([served], lambda: metrics.cluster_text({"m": served.fleet}, ()))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with client_for(listener.getsockname()[1]) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()
            engine.close()


def client_for(port, kind=openai.OpenAI):
    return kind(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
