"""A command never succeeds while a live replica has missed it."""

import asyncio
from unittest.mock import Mock

import pytest

from octavo.cluster.config.options import ModelConfig
from octavo.cluster.gateway.replica_pool import ReplicaPool
from octavo.cluster.routing.replica_set import ReplicaSet
from octavo.engine.commands import Ping, RankInfo, Reply
from octavo.engine.errors import UnavailableError
from octavo.replicas.process import wire


def pool_of_a_and_b(results_async):
    replica_set = ReplicaSet()
    replica_set.update({"a": {}, "b": {}})
    handle = Mock()
    handle.broadcast.return_value.results_async = results_async
    config = ModelConfig(model="m", silence_timeout_s=2, engine={"stall_timeout_s": 2})
    return ReplicaPool(handle, replica_set, config, "gateway")


async def test_a_replica_that_serve_skipped_is_named():
    async def only_a(return_exceptions):
        return [wire.pack(Reply([RankInfo(0, 1, replica="a")]))]

    with pytest.raises(UnavailableError, match="did not reach the replica b"):
        await pool_of_a_and_b(only_a).control(Ping())


@pytest.mark.slow
async def test_a_host_that_is_cut_off_is_not_awaited_for_ever():
    async def never(return_exceptions):
        await asyncio.Future()

    with pytest.raises(UnavailableError, match="not every replica answered"):
        await pool_of_a_and_b(never).control(Ping())
