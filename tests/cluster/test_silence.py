"""Which waits count against a replica. across_hosts.py cuts a real link."""

import asyncio
import gc
import math
import threading
import time
import weakref
from unittest.mock import Mock

import pytest

from octavo.cluster.gateway.silence import SilenceWatch
from octavo.engine.config import EngineConfig
from octavo.engine.request import Request
from octavo.engine.sampling_params import SamplingParams
from octavo.replicas.process import wire
from octavo.replicas.process.client import EngineClient
from octavo.replicas.serve.deployment import Replica

TIMEOUT_S = 0.1


class RoutingInfo:
    def __init__(self, replica, is_sent=True):
        self.replica = replica
        self.is_sent = is_sent
        self.is_accepted = False


def message_after(seconds):
    return asyncio.sleep(seconds, "message")


async def test_only_the_silent_replica_is_given_up():
    watch = SilenceWatch(TIMEOUT_S)
    lost = asyncio.create_task(watch.receive(message_after(60), RoutingInfo("lost"), math.inf))
    queued = asyncio.create_task(watch.receive(message_after(60), RoutingInfo("busy"), math.inf))
    while not lost.done():
        await watch.receive(message_after(0), RoutingInfo("busy"), math.inf)
    assert isinstance(lost.exception(), TimeoutError)
    await watch.receive(message_after(0), RoutingInfo("busy"), math.inf)
    assert not queued.done()
    queued.cancel()


async def test_taking_a_request_ends_a_silence_once():
    watch, routing = SilenceWatch(3600), RoutingInfo("thawed")
    waiting = asyncio.create_task(watch.receive(message_after(60), routing, math.inf))

    async def survives(num_checks):
        await asyncio.sleep(0)
        for _ in range(num_checks):
            watch._check()
        await asyncio.wait([waiting], timeout=TIMEOUT_S)
        return not waiting.done()

    assert await survives(10)
    routing.is_accepted = True
    assert await survives(10)
    assert not await survives(1)
    assert isinstance(waiting.exception(), TimeoutError)


async def test_routing_is_not_silence_but_has_a_deadline_of_its_own():
    watch, unsent = SilenceWatch(TIMEOUT_S), RoutingInfo("first choice", is_sent=False)
    assert await watch.receive(message_after(5 * TIMEOUT_S), unsent, math.inf) == "message"
    with pytest.raises(TimeoutError):
        await watch.receive(message_after(60), unsent, asyncio.get_running_loop().time())


async def test_a_pause_of_the_gateway_is_not_silence():
    async def message_after_a_pause():
        time.sleep(3 * TIMEOUT_S)  # noqa: ASYNC251
        return await message_after(TIMEOUT_S / 100)

    watch = SilenceWatch(TIMEOUT_S)
    assert (
        await watch.receive(message_after_a_pause(), RoutingInfo("healthy"), math.inf) == "message"
    )


async def test_a_cancelled_wait_leaves_nothing_for_the_collector(request):
    gc.disable()
    request.addfinalizer(gc.enable)
    watch = SilenceWatch(TIMEOUT_S)
    task = asyncio.create_task(watch.receive(message_after(60), RoutingInfo("healthy"), math.inf))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    reference = weakref.ref(task)
    del task
    assert reference() is None


@pytest.mark.slow
async def test_keepalives_go_on_while_a_resumed_request_is_replayed(tiny, monkeypatch):
    def slow_replay(*arguments):
        assert heard.wait(60)
        return replay(*arguments)

    heard, replay = threading.Event(), EngineClient.text_stream
    monkeypatch.setattr(EngineClient, "text_stream", slow_replay)
    context = Mock(app_name="a", deployment="d", replica_id=Mock(unique_id="r"))
    monkeypatch.setattr("ray.serve.get_replica_context", lambda: context)
    monkeypatch.setattr("octavo.replicas.serve.deployment.shared_storage", lambda *_: {})
    monkeypatch.setattr(
        "octavo.replicas.serve.deployment.sharing_host_memory", lambda config, _: config
    )
    config = EngineConfig(tiny("llama"), device="cpu", num_kv_blocks=8)
    replica = Replica(config, fingerprint=None, cpus=1, lora_modules={}, silence_timeout_s=0.5)
    params = SamplingParams(max_tokens=3, ignore_eos=True)
    request = Request("r", prompt_token_ids=[1], params=params, seed=0, resumed={0: [5, 6]})

    pieces = replica.generate(wire.pack(request), "gateway", "stream_id")
    assert wire.unpack(await anext(pieces)).deltas == []
    heard.set()
    [last] = [delta async for piece in pieces for delta in wire.unpack(piece).deltas]
    assert last.finish_reason == "length"
