"""`octavo serve --config --address` on a real Ray: two gateways, two models, autoscaling."""

import asyncio
import json
import re
import time
from contextlib import asynccontextmanager
from pathlib import Path

import openai
import pytest
import yaml
from ray import serve

from octavo.cluster.application import build_app
from octavo.cluster.config.serve_file import IMPORT_PATH
from tests.support.local_server import client_for
from tests.support.ray_nodes import SMALL, metric, metrics_text, ray_nodes, start_serve
from tests.support.serving import serving
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.ray]

SERVES_OWN_DRAIN_S = 20
SECRET = "a private prompt"
ENDLESS = {"max_tokens": 60_000, "stream": True, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def args(tiny):
    scaling = {"max_replicas": 2, "upscale_delay_s": 0, "downscale_delay_s": 2}
    engine = {"max_model_len": 100_000, "max_num_seqs": 4, "num_kv_blocks": 50_000, "device": "cpu"}
    models = [
        {"model": tiny("t5"), "served_model_name": "m", "engine": engine, "autoscaling": scaling},
        {"model": tiny("gpt2"), "served_model_name": "other", "autoscaling": scaling},
    ]
    return {"gateways": 2, "models": [model | {"max_queued_requests": 16} for model in models]}


@pytest.fixture(scope="module")
def cluster(args, tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "serve.yaml"
    path.write_text(yaml.dump({"applications": [{"import_path": IMPORT_PATH, "args": args}]}))
    with ray_nodes() as nodes:
        port = start_serve()
        nodes.add_node(num_cpus=4, **SMALL)
        with serving("--config", path, "--address", nodes.address, port=port):
            yield nodes, port
        assert serve.status().applications == {}


@pytest.fixture
def port(cluster):
    return cluster[1]


@pytest.fixture
async def client(port):
    async with client_for(port, openai.AsyncOpenAI) as client:
        yield client


def all_logs(nodes):
    paths = Path(nodes.head_node.get_logs_dir_path()).rglob("*.*")
    return "".join(path.read_text(errors="replace") for path in paths)


async def replicas(port, count, model="m"):
    await eventually(
        lambda: metric(port, "replicas", model_name=model), lambda now: now == count, 0.2
    )


async def ask(client, model="m"):
    reply = await client.completions.create(model=model, prompt=SECRET, max_tokens=5, temperature=0)
    return reply.choices[0].text


def start_streams(client, count):
    calls = (client.completions.create(model="m", prompt="a", **ENDLESS) for _ in range(count))
    return list(map(asyncio.create_task, calls))


async def hang_up(calls):
    """Disconnects those that are waiting or streaming, and returns the errors of the others."""
    for call in calls:
        call.cancel()
    results = await asyncio.gather(*calls, return_exceptions=True)
    for result in results:
        if isinstance(result, openai.AsyncStream):
            await result.close()
    return [result for result in results if isinstance(result, Exception)]


@asynccontextmanager
async def streaming(client):
    """Yields the replica of a stream, which must neither fail nor end inside the block."""

    async def read():
        async for _ in stream.response.aiter_bytes():  # parsing would take a whole core
            await asyncio.sleep(0.2)

    async with await client.completions.create(model="m", prompt=SECRET, **ENDLESS) as stream:
        reader = asyncio.create_task(read())
        yield stream.response.headers["x-octavo-replica"]
        assert not reader.done()
        reader.cancel()


async def test_from_zero_to_two_and_back_with_no_failed_request(client, port):
    assert [model.id async for model in client.models.list()] == ["m", "other"]
    assert await client.get(f"http://127.0.0.1:{port}/health", cast_to=object) == {"status": "ok"}
    assert metric(port, "replicas") == 0

    expected = await ask(client)
    await replicas(port, 1)
    async with streaming(client) as first:
        crowd = start_streams(client, 6)
        await replicas(port, 2)
        async with streaming(client) as second:
            assert first != second
            assert await hang_up(crowd) == []
            await replicas(port, 1)  # one of the two streams is now on a draining replica
            until = time.monotonic() + SERVES_OWN_DRAIN_S + 2
            while time.monotonic() < until:
                assert await ask(client) == expected
                await asyncio.sleep(1)
    await replicas(port, 0)
    assert (metric(port, "failovers_total"), metric(port, "requests_failed_total")) == (0, 0)


async def test_a_burst_is_refused_in_part_and_leaves_nothing_behind(client, port):
    calls = start_streams(client, 60)
    await eventually(lambda: sum(call.done() for call in calls), lambda done: done >= 44)
    await eventually(lambda: metric(port, "num_requests_running"), bool, 0.2)
    refusals = await hang_up(calls)

    assert {refusal.status_code for refusal in refusals} == {429}
    assert all(1 <= int(refusal.response.headers["retry-after"]) <= 60 for refusal in refusals)
    await replicas(port, 0)
    assert metric(port, "requests_rejected_total") == len(refusals)


async def test_another_model_its_metrics_and_its_logs(cluster, client, port):
    replies = [
        await client.completions.create(
            model="other", prompt=SECRET * 2, max_tokens=3, extra_body={"ignore_eos": True}
        )
        for _ in range(12)
    ]
    expected = {
        "prompt_tokens_total": 12 * 33,
        "prefix_cache_hits_total": 11 * 32,
        "generation_tokens_total": 12 * 3,
        "request_success_total": 12,
        "time_to_first_token_seconds_count": 12,
        "e2e_request_latency_seconds_count": 12,
    }
    for _ in range(4):  # whichever gateway answers
        await eventually(
            lambda: {name: metric(port, name, model_name="other") for name in expected},
            lambda now: now == expected,
        )
    text = metrics_text(port)
    assert len(set(re.findall(r'gateway="(\w+)"', text))) == 2
    dashboard = json.loads((Path(__file__).parents[2] / "configs/grafana.json").read_text())
    assert set(re.findall(r"octavo:\w+", str(dashboard))) <= set(re.findall(r"octavo:\w+", text))

    logs = all_logs(cluster[0])
    assert all(f"request {reply.id}-0 finished" in logs for reply in replies)
    assert SECRET not in logs
    with pytest.raises(openai.BadRequestError, match="must be given"):
        await client.completions.create(model=None, prompt="a")


async def test_a_rolling_update_drains(args, client, port):
    [model] = args["models"][:1]
    updated = {"models": [model | {"engine": model["engine"] | {"max_model_len": 99_000}}]}

    async def limit():
        assert await ask(client) == expected
        return [model.max_model_len async for model in client.models.list()]

    expected = await ask(client)
    async with streaming(client):
        serve.run_many(
            [serve.RunTarget(build_app(updated), "octavo")],
            wait_for_ingress_deployment_creation=False,
            wait_for_applications_running=False,
        )
        await eventually(limit, lambda now: now == [99_000], 0.2)
