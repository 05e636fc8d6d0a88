import json
import shutil

import pytest

from octavo.bench.server import free_port
from tests.support.local_server import http_for, local_server
from tests.support.markup import save_marked_model

KEY = "sesame"


@pytest.fixture(scope="session")
def guarded(tiny, tmp_path_factory):
    """A server with a key, small limits, gRPC, and sampling defaults in its checkpoint."""
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("guarded") / "model")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 40, "temperature": 0.8}))
    limits = {"max_body_bytes": 100_000, "max_output_bytes": 1_000_000}
    settings = {"api_key": KEY, "grpc_port": free_port(), **limits}
    settings["allowed_origins"] = ["https://App.example.com/"]  # as pasted from an address bar
    with local_server(folder, settings, max_model_len=256) as client:
        client.api_key, client.grpc_port, client.folder = KEY, settings["grpc_port"], folder
        yield client


@pytest.fixture(scope="session")
def http(guarded):
    with http_for(guarded) as client:
        yield client


@pytest.fixture(scope="session")
def agent(tiny, tmp_path_factory):
    """A server with Qwen3's template and random weights. See `saying`."""
    folder = save_marked_model(tiny("llama"), tmp_path_factory.mktemp("agent") / "model")
    with local_server(folder, {"api_key": KEY}, load_format="dummy") as client:
        client.api_key = KEY
        yield client
