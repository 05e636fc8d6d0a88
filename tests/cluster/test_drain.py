"""The end of a drain. tests/cli/test_serve.py drains a real server."""

import asyncio
from types import SimpleNamespace

import pytest

from octavo.calls.errors import DrainingError
from octavo.cluster.config.options import ModelConfig
from octavo.cluster.gateway.metrics import Metrics
from octavo.cluster.gateway.served_model import ServedModel
from octavo.cluster.routing.replica_set import ReplicaSet
from octavo.replicas.serve.adapter_store import AdapterStore


async def test_calls_that_have_not_started_are_told_too():
    async def no_replica(_):
        asked.set()
        await asyncio.sleep(60)

    asked = asyncio.Event()
    pool = SimpleNamespace(replica_set=ReplicaSet(), limits=no_replica)
    model = ServedModel(ModelConfig(model="m"), None, pool, AdapterStore({}, 1), Metrics("g"))
    waiting = asyncio.create_task(model.request_builder())
    await asked.wait()
    model.fail_all_calls(DrainingError())
    with pytest.raises(DrainingError):
        await waiting
    with pytest.raises(DrainingError):
        model.start([], {})
