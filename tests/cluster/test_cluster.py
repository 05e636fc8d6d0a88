"""The shipped Serve YAML on a real Ray: one gpt2 replica with a small pool, and its counters."""

import asyncio
from contextlib import suppress
from functools import cache
from pathlib import Path

import openai
import psutil
import pytest
import yaml
from ray import serve
from ray.serve.schema import ServeDeploySchema

from octavo.cluster.application import build_app
from octavo.cluster.local.shutdown import drain_gateways
from octavo.replicas.process import wire
from tests.support.local_server import client_for
from tests.support.names import CAT, GPT2
from tests.support.ray_nodes import ENGINE, processes
from tests.support.waiting import eventually, is_idle

pytestmark = [pytest.mark.slow, pytest.mark.ray]

LONG = {"model": "m", "prompt": CAT, "max_tokens": 1000, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def port(shared_ray):
    schema = ServeDeploySchema(
        **yaml.safe_load((Path(__file__).parents[2] / "configs/cpu.yaml").read_text())
    )
    [application] = schema.applications
    assert application.import_path == f"{build_app.__module__}:{build_app.__name__}"
    engine = application.args["engine"] | {
        "max_num_seqs": 4,
        "max_num_batched_tokens": 8,
        "num_kv_blocks": 256,
    }
    args = application.args | {
        "model": GPT2,
        "served_model_name": "m",
        "replicas": 1,
        "replica_wait_s": 2,
        "drain_timeout_s": 1,
        "engine": engine,
    }
    with shared_ray.application(args) as port:
        yield port


@pytest.fixture
async def client(port):
    async with client_for(port, openai.AsyncOpenAI) as client:
        yield client
    await eventually(stats, is_idle)


async def stats():
    handle = await asyncio.to_thread(serve.get_deployment_handle, deployment(), "octavo")
    return wire.unpack(await handle.status.remote())[1]


@cache
def deployment():
    [name] = serve.status().applications["octavo"].deployments.keys() - {"Gateway"}
    return name


async def read_all(client, **options):
    reply = await client.completions.create(**options)
    return (
        "".join([chunk.choices[0].text async for chunk in reply])
        if options.get("stream")
        else reply.choices[0].text
    )


async def test_bad_requests_do_not_hurt_a_stream(client):
    options = {"model": "m", "prompt": CAT, "max_tokens": 40, "temperature": 0}
    expected = await read_all(client, **options)
    healthy = asyncio.create_task(read_all(client, **options, stream=True))
    refusals = [("prompt", "")]
    for bad in (50257, -1):
        refusals += [
            ("prompt", [bad]),
            ("logit_bias", {bad: 1}),
            ("stop_token_ids", [bad]),
            ("draft_token_ids", [bad]),
        ]
    for param, value in refusals:
        with pytest.raises(openai.BadRequestError) as refusal:
            await client.completions.create(**options, extra_body={param: value})
        assert refusal.value.param == param
    assert await healthy == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefilling", "decoding"])
async def test_a_disconnect_stops_the_work_and_spares_a_neighbour(client, phase, stream):
    neighbour = await client.completions.create(
        **LONG, stream=True, n=4 if phase == "queued" else 1
    )
    before = await eventually(stats, lambda now: now.num_running and not now.num_waiting)
    options = (
        LONG | {"prompt": [int(stream)] * 1000, "max_tokens": 20} if phase == "prefilling" else LONG
    )
    leaver = asyncio.create_task(read_all(client, **options, n=3, stream=stream))

    waiting = {"queued": 3, "prefilling": 2, "decoding": 0}[phase]
    busy = await eventually(
        stats,
        lambda now: (
            (now.num_running, now.num_waiting) == (before.num_running + 3 - waiting, waiting)
        ),
    )
    leaver.cancel()
    after = await eventually(
        stats, lambda now: (now.num_running, now.num_waiting) == (before.num_running, 0)
    )

    assert after.num_steps - busy.num_steps < 50  # finishing would take 140 to 1,000
    assert (await anext(neighbour)).choices[0].finish_reason is None
    await neighbour.close()


def test_only_the_engine_loads_torch(port):
    rays_own = [child for child in psutil.Process().children() if "/ray/" in str(child.cmdline())]
    loaded = [
        process
        for child in rays_own
        for process in [child, *child.children(recursive=True)]
        if has_loaded_torch(process)
    ]
    assert loaded
    assert loaded == processes(ENGINE)


def has_loaded_torch(process):
    with suppress(FileNotFoundError, ProcessLookupError):  # an idle worker may have ended
        return "libtorch" in Path(f"/proc/{process.pid}/maps").read_text()
    return False


async def test_with_no_replica_left_a_stream_ends_at_its_deadline_and_one_returns(client):
    stream = await client.completions.create(**LONG, stream=True)
    [engine] = processes(ENGINE)
    engine.kill()
    with pytest.raises(openai.APIError, match="no replica became available within 2 s"):
        [chunk async for chunk in stream]

    async def try_once():
        try:
            return await read_all(client, model="m", prompt=CAT, max_tokens=1, temperature=0)
        except openai.InternalServerError:
            await asyncio.sleep(0.5)

    assert await eventually(try_once, bool) == ","


async def test_a_stream_that_outlasts_the_drain_is_told_so(client):
    """The last test of this server."""
    stream = await client.completions.create(**LONG, stream=True)
    assert await asyncio.to_thread(drain_gateways, "octavo") <= 0
    with pytest.raises(openai.APIError, match="drain_timeout_s"):
        [chunk async for chunk in stream]
