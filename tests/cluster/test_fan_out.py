"""How many of one call's requests are under way at once."""

import asyncio
from unittest.mock import Mock

import pytest

from octavo.calls.progress import Progress
from octavo.cluster.config.options import ModelConfig
from octavo.cluster.gateway.metrics import Metrics
from octavo.cluster.gateway.replica_pool import ReplicaPool
from octavo.cluster.gateway.served_model import ServedModel
from octavo.cluster.routing.replica_set import ReplicaSet
from octavo.engine.request import Delta, Request
from octavo.engine.sampling_params import SamplingParams
from octavo.replicas.process import wire
from octavo.replicas.serve.adapter_store import AdapterStore

MAX_NUM_SEQS = 10


class SentRequest:
    """Stands for Serve's response. The test plays the replica."""

    def __init__(self, packed, acknowledge):
        self.request_id = wire.unpack(packed).request_id
        self.wants_acknowledgement = acknowledge
        self._pieces = asyncio.Queue()

    def acknowledge(self):
        self._pieces.put_nowait(wire.pack(Progress("replica", 0, [])))

    def finish(self):
        delta = Delta(self.request_id, 0, token_ids=[7], finish_reason="length")
        self._pieces.put_nowait(wire.pack(Progress("replica", 1, [delta])))
        self._pieces.put_nowait(b"")

    def cancel(self):
        pass

    def __anext__(self):
        return self._pieces.get()


@pytest.fixture
def sent():
    return []


@pytest.fixture
def model(sent):
    def remote(packed, gateway, stream_id, acknowledge, routing):
        sent.append(SentRequest(packed, acknowledge))
        return sent[-1]

    handle = Mock(**{"options.return_value.remote": remote})
    config = ModelConfig(model="m", engine={"max_num_seqs": MAX_NUM_SEQS})
    pool = ReplicaPool(handle, ReplicaSet(), config, "gateway")
    pool.replica_set.update({"replica": {}})
    return ServedModel(config, None, pool, AdapterStore({}, 1), Metrics("gateway"))


def start(model, name, count):
    fields = {"prompt_token_ids": [1], "params": SamplingParams(), "seed": 0}
    return model.start([Request(f"{name}{index}", **fields) for index in range(count)], {})


async def settle():
    for _ in range(200):
        await asyncio.sleep(0)


async def test_a_large_call_sends_no_faster_than_replicas_take(model, sent):
    large = start(model, "large", 100)
    await settle()
    assert [each.wants_acknowledgement for each in sent] == [True] * 8

    small = start(model, "small", 1)
    sent[0].acknowledge()
    await settle()
    later = {each.request_id: each.wants_acknowledgement for each in sent[8:]}
    assert later == {"small0": False, "large8": True}
    large.cancel()
    small.cancel()


async def test_a_large_call_runs_twice_what_the_live_engines_hold(model, sent):
    async def acknowledge_all():
        for each in sent:  # it grows meanwhile
            each.acknowledge()
            await settle()

    call = start(model, "large", 100)
    await settle()
    await acknowledge_all()
    assert len(sent) == 2 * MAX_NUM_SEQS

    model.replica_set.update({"replica": {}, "new": {}})
    sent.pop().finish()
    await settle()
    await acknowledge_all()
    assert len(sent) == 4 * MAX_NUM_SEQS

    while sent:
        sent.pop().finish()
        await settle()
    update = await call.whole()
    assert sorted(index for index, _ in update.deltas) == list(range(100))
