"""How the protocols find and store adapters, over a registry that only records what it is told."""

from types import SimpleNamespace

import numpy as np
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from octavo.calls.catalog import Catalog, Target
from octavo.engine.adapters import Adapter
from octavo.protocols.http.errors import handle_errors
from octavo.protocols.kserve.row_adapters import RowAdapters
from octavo.protocols.openai.adapters import adapter_routes


class Registry:
    def __init__(self, *names):
        self.by_name = dict.fromkeys(names, "an adapter")
        self.stored_tasks = []

    def find(self, name):
        return self.by_name.get(name)

    def unload(self, name):
        del self.by_name[name]

    def set_task(self, task_id, adapter):
        self.stored_tasks.append(task_id)
        return adapter


@pytest.mark.parametrize(
    ("model", "status"), [(None, 200), ("owner", 200), ("other", 400), ("unknown", 404)]
)
def test_unloading_heeds_the_model(model, status):
    owner = SimpleNamespace(name="owner", loras=Registry("a"))
    other = SimpleNamespace(name="other", loras=Registry())
    app = FastAPI()
    handle_errors(app)
    app.include_router(adapter_routes(Catalog([other, owner])))

    body = {"lora_name": "a", "model": model}
    response = TestClient(app).post("/v1/unload_lora_adapter", json=body)
    assert response.status_code == status
    if status == 200:
        assert owner.loras.find("a") is None
    else:
        assert response.json()["error"]["param"] == "model"
        assert owner.loras.find("a") is not None


@pytest.mark.parametrize("num_weight_rows", [1, 3])
def test_weights_are_hashed_once_however_many_rows_share_them(monkeypatch, num_weight_rows):
    hashed = []
    adapter_of = Adapter.of

    def counting(pairs, param):
        hashed.append(pairs)
        return adapter_of(pairs, param)

    monkeypatch.setattr(Adapter, "of", counting)
    tensors = {
        "lora_weights": np.arange(4 * num_weight_rows, dtype=np.float32).reshape(-1, 1, 4),
        "lora_config": np.array([[[1, 0, 1]]]),  # the query projection of layer 0, at rank 1
    }
    limits = SimpleNamespace(
        projections={"model.layers.{}.self_attn.q_proj": [1, 2, 2]}, check_adapter=lambda *_: None
    )
    registry = Registry()
    adapters = RowAdapters(tensors, Target("m", SimpleNamespace(loras=registry)), limits)

    digests = {adapters.of_row(index, task_id=7).digest for index in range(3)}
    assert len(digests) == len(hashed) == len(registry.stored_tasks) == num_weight_rows
