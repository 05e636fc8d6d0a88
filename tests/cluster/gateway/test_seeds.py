from types import SimpleNamespace
from unittest.mock import AsyncMock

from octavo import LLM, SamplingParams
from octavo.cluster.config.options import ModelConfig
from octavo.cluster.gateway.metrics import Metrics
from octavo.cluster.gateway.served_model import ServedModel
from octavo.cluster.routing.replica_set import ReplicaSet
from octavo.replicas.serve.adapter_store import AdapterStore


async def test_gateways_with_one_engine_seed_draw_different_samples(tiny):
    async def first_seed(gateway, num_gateways):
        pool = SimpleNamespace(replica_set=ReplicaSet(), limits=AsyncMock(return_value=limits))
        model = ServedModel(config, None, pool, AdapterStore({}, 1), Metrics(gateway), num_gateways)
        return (await model.request_builder()).build("r", [1], SamplingParams()).seed

    config = ModelConfig(model=tiny("llama"), engine={"seed": 3})
    limits = LLM(config.model, device="cpu")._engine.limits
    assert await first_seed("a", 1) == await first_seed("b", 1)
    assert await first_seed("a", 2) != await first_seed("b", 2)
