"""Which waits count against a replica. across_hosts.py cuts a real link."""

import asyncio
import math
import time

import pytest

from octavo.cluster.silence import SilenceWatch

TIMEOUT_S = 0.1


class Ticket:
    def __init__(self, replica, is_sent=True):
        self.replica = replica
        self.is_sent = is_sent


def message_after(seconds):
    return asyncio.sleep(seconds, "message")


async def test_only_the_silent_replica_is_given_up():
    watch = SilenceWatch(TIMEOUT_S)
    lost = asyncio.create_task(watch.receive(message_after(60), Ticket("lost"), math.inf))
    queued = asyncio.create_task(watch.receive(message_after(60), Ticket("busy"), math.inf))
    while not lost.done():
        await watch.receive(message_after(0), Ticket("busy"), math.inf)
    assert isinstance(lost.exception(), TimeoutError)
    await watch.receive(message_after(0), Ticket("busy"), math.inf)
    assert not queued.done()
    queued.cancel()


async def test_routing_is_not_silence_but_has_a_deadline_of_its_own():
    watch, unsent = SilenceWatch(TIMEOUT_S), Ticket("first choice", is_sent=False)
    assert await watch.receive(message_after(5 * TIMEOUT_S), unsent, math.inf) == "message"
    with pytest.raises(TimeoutError):
        await watch.receive(message_after(60), unsent, asyncio.get_running_loop().time())


async def test_a_pause_of_the_gateway_is_not_silence():
    async def message_after_a_pause():
        time.sleep(3 * TIMEOUT_S)  # noqa: ASYNC251
        return await message_after(TIMEOUT_S / 100)

    watch = SilenceWatch(TIMEOUT_S)
    assert await watch.receive(message_after_a_pause(), Ticket("healthy"), math.inf) == "message"
