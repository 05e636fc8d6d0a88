import asyncio
import socket
import threading
from queue import SimpleQueue

import psutil
import pytest

from octavo import EngineError, SamplingParams
from octavo.engine.cache.bloom_filter import unpack_bloom_filter
from octavo.engine.commands import Ping, ResetCache
from octavo.engine.config import EngineConfig
from octavo.engine.engine import Engine
from octavo.engine.models.description import describe
from octavo.engine.request import Request
from octavo.replicas.process.channel import Channel
from octavo.replicas.process.client import EngineClient
from octavo.replicas.process.heartbeat import Heartbeat
from octavo.replicas.process.loop import EngineLoop
from octavo.replicas.process.messages import Control, ControlReply, Start


async def cached_tokens(client):
    request = Request("r", list(range(3, 43)), SamplingParams(max_tokens=1), 0)
    with client.submit(request) as stream:
        [delta] = await anext(stream)
    return delta.num_cached_tokens


@pytest.mark.slow
async def test_a_command_reaches_both_ranks_or_fails_with_them(tiny, request):
    config = EngineConfig(tiny("llama"), device="cpu", num_kv_blocks=16, tensor_parallel_size=2)
    client = EngineClient(config, None)
    request.addfinalizer(client.close)
    [worker] = psutil.Process(client.process.pid).children()
    assert [await cached_tokens(client) for _ in range(2)] == [0, 39]

    ping, reset = await asyncio.gather(client.control(Ping()), client.control(ResetCache()))
    assert ping == reset
    assert [(r.rank, r.pid) for r in reset.ranks] == [(0, client.process.pid), (1, worker.pid)]
    assert not unpack_bloom_filter(client.heartbeat.bloom_filter).any()
    assert await cached_tokens(client) == 0

    worker.suspend()
    unanswered = asyncio.create_task(client.control(Ping()))
    await asyncio.sleep(0)
    worker.kill()
    for command in (unanswered, client.control(Ping())):
        with pytest.raises(EngineError, match="rank 1 ended"):
            await command


def test_heartbeats_go_on_during_a_long_command(tiny, monkeypatch):
    def slow_execute(engine, command):
        if command == ResetCache():
            started.set()
            assert may_finish.wait(60)
        return execute(engine, command)

    def run_until_closed():
        with pytest.raises(OSError, match=r"Broken pipe|reset"):
            loop.run()

    started, may_finish, execute = threading.Event(), threading.Event(), Engine.execute
    monkeypatch.setattr(Engine, "execute", slow_execute)
    ours, theirs = socket.socketpair()
    inbox = SimpleQueue()
    inbox.put(Control("0", ResetCache()))
    config = EngineConfig(tiny("llama"), device="cpu", num_kv_blocks=8)
    loop = EngineLoop(Start(config, describe(config), None), Channel(theirs), inbox)
    thread = threading.Thread(target=run_until_closed, daemon=True)
    thread.start()

    ours.settimeout(30)
    messages = iter(Channel(ours))
    assert started.wait(60)
    assert all(isinstance(next(messages), Heartbeat) for _ in range(3))  # one came before it
    may_finish.set()
    assert any(isinstance(message, ControlReply) for message in messages)
    Channel(ours).close()
    thread.join()
    theirs.close()
