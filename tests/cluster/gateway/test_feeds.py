"""A real pool and a real replica, joined by a stand-in for Serve that can delay and cut calls."""

import asyncio
from collections import Counter
from contextlib import aclosing
from unittest.mock import Mock, patch

import pytest
from grpc import RpcError

from octavo.calls.errors import ReplicaLostError
from octavo.cluster.config.options import ModelConfig
from octavo.cluster.gateway.replica_pool import ReplicaPool
from octavo.cluster.routing.replica_set import ReplicaSet
from octavo.engine.config import EngineConfig
from octavo.engine.request import Request
from octavo.engine.sampling_params import SamplingParams
from octavo.replicas.serve.deployment import Replica
from tests.support.forking import forked_children
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

ENDLESS = 20_000


class Call:
    """Like gRPC, it runs the replica's side ahead of the reader."""

    def __init__(self, pieces, delay_s):
        self.num_messages = 0
        self._delay_s = delay_s
        self._sent = asyncio.Queue()
        self.task = asyncio.create_task(self._run(pieces))

    async def _run(self, pieces):
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    self.num_messages += 1
                    self._sent.put_nowait(piece)
            self._sent.put_nowait(b"")
        except Exception as error:
            self._sent.put_nowait(error)

    async def __anext__(self):
        item = await self._sent.get()
        await asyncio.sleep(self._delay_s)
        if isinstance(item, Exception):
            raise item
        return item

    def cancel(self):
        self.task.cancel()

    def cut(self):
        self.cancel()
        self._sent.put_nowait(RpcError())


class Serve:
    def __init__(self, replica, delays_s=None):
        self.calls = {"generate": [], "feed": []}
        self._replica = replica
        self._delays_s = Counter(delays_s)
        self.pool = ReplicaPool(self, ReplicaSet(), ModelConfig(model="m"), "gateway")

    def options(self, method_name, **_):
        def remote(*arguments, routing=None, **options):
            if routing is not None:
                routing.is_sent = routing.is_accepted = True
            pieces = getattr(self._replica, method_name)(*arguments, **options)
            self.calls[method_name].append(Call(pieces, self._delays_s[method_name]))
            return self.calls[method_name][-1]

        return Mock(remote=remote)

    async def tokens(self, seed, max_tokens):
        """Of two samples, with their text."""
        params = SamplingParams(n=2, max_tokens=max_tokens, ignore_eos=True, logprobs=1)
        samples = [([], []), ([], [])]
        async with aclosing(self.pool.generate(Request("r", [1], params, seed), 10)) as stream:
            async for progress in stream:
                for delta in progress.deltas:
                    samples[delta.index][0].extend(delta.token_ids)
                    samples[delta.index][1].extend(delta.text)
        return samples


@pytest.fixture(scope="module")
def replica(long_llama):
    context = Mock(app_name="a", deployment="d", replica_id=Mock(unique_id="r"))
    module = "octavo.replicas.serve.deployment"
    config = EngineConfig(long_llama, device="cpu", num_kv_blocks=20_000)
    with (
        patch("ray.serve.get_replica_context", lambda: context),
        patch(f"{module}.shared_storage", lambda *_: {}),
        patch(f"{module}.sharing_host_memory", lambda config, _: config),
        forked_children(),
    ):
        return Replica(config, fingerprint=None, cpus=1, lora_modules={}, silence_timeout_s=2)


async def on_a_feed(serve, replica, count=6):
    """Endless requests, once the feed carries them all."""
    tasks = [asyncio.create_task(serve.tokens(seed, ENDLESS)) for seed in range(count)]
    await eventually(
        lambda: [len(feed._streams) for feed in replica._feeds.values()], [count].__eq__
    )
    return tasks


async def assert_all_is_given_back(serve, replica):
    """An open call would keep the replica from draining."""
    calls = serve.calls["generate"] + serve.calls["feed"]
    await eventually(lambda: all(call.task.done() for call in calls), bool)
    await eventually(lambda: replica._client.stats.num_running, lambda count: count == 0)
    assert not replica._feeds


@pytest.mark.parametrize("slow_side", ["generate", "feed"])
async def test_no_token_is_lost_or_reordered_whichever_call_is_late(replica, slow_side):
    alone = [await Serve(replica).tokens(seed, 10 + 15 * seed) for seed in range(5)]
    serve = Serve(replica, {slow_side: 0.02})
    endless = await on_a_feed(serve, replica)
    assert await asyncio.gather(*(serve.tokens(seed, 10 + 15 * seed) for seed in range(5))) == alone
    assert [call.num_messages for call in serve.calls["generate"][-5:]] == [1] * 5
    assert len(serve.calls["feed"]) == 1
    for task in endless:
        task.cancel()
    await assert_all_is_given_back(serve, replica)


async def test_a_feed_that_is_cut_fails_its_requests_over(replica):
    serve = Serve(replica)
    tasks = await on_a_feed(serve, replica)
    serve.calls["feed"][0].cut()
    errors = await asyncio.gather(*tasks, return_exceptions=True)
    assert {type(error) for error in errors} == {ReplicaLostError}
    await assert_all_is_given_back(serve, replica)


async def test_a_request_whose_own_call_is_cut_does_not_wait_on_the_feed(replica):
    serve = Serve(replica)
    first, *others = await on_a_feed(serve, replica)
    serve.calls["generate"][0].cut()
    with pytest.raises(ReplicaLostError):
        await first
    assert not any(task.done() for task in others)
    for task in others:
        task.cancel()
    await assert_all_is_given_back(serve, replica)


async def test_without_a_feed_requests_stay_on_their_own_calls(replica, monkeypatch):
    """As when the replica is draining, and Serve gives the call to another."""
    feed = replica.feed
    monkeypatch.setattr(replica, "feed", lambda *arguments, replica: feed(*arguments, replica="b"))
    serve = Serve(replica)
    results = await asyncio.gather(*(serve.tokens(seed, 200) for seed in range(6)))
    assert [len(samples[0][0]) for samples in results] == [200] * 6
    assert {call.num_messages for call in serve.calls["feed"]} == {0}
