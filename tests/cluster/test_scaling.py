"""`octavo serve --config --address` on a real Ray: two gateways, three models, autoscaling."""

import asyncio
import json
import re
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import openai
import psutil
import pytest
import tritonclient.grpc as triton
import yaml
from ray import serve

from octavo.bench.server import free_port
from octavo.cluster.application import build_app
from octavo.cluster.config.serve_file import IMPORT_PATH
from tests.support.local_server import client_for
from tests.support.ray_nodes import ENGINE, metric, metrics_text, processes, suspended
from tests.support.serving import is_alive, serving
from tests.support.triton_client import arrays, stop_tensors, tensors
from tests.support.triton_client import streaming as grpc_stream
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.ray]

SERVES_OWN_DRAIN_S = 20
SECRET = "a private prompt"
ENDLESS = {"max_tokens": 60_000, "stream": True, "extra_body": {"ignore_eos": True}}
ENGINE_OPTIONS = {
    "device": "cpu",
    "max_model_len": 100_000,
    "max_num_seqs": 4,
    "num_kv_blocks": 50_000,
    "stall_timeout_s": 600,  # the tests suspend engines
}
GRPC_PORT = free_port()


@pytest.fixture(scope="module")
def models(tiny, long_llama):
    def model(name, folder, max_replicas, downscale_delay_s=2):
        scaling = {
            "max_replicas": max_replicas,
            "upscale_delay_s": 0,
            "downscale_delay_s": downscale_delay_s,
        }
        return {
            "model": folder,
            "served_model_name": name,
            "engine": ENGINE_OPTIONS,
            "autoscaling": scaling,
            "max_queued_requests": 16,
        }

    return {
        "m": model("m", tiny("t5"), max_replicas=2),
        "crowded": model("crowded", tiny("t5"), max_replicas=1),
        "other": model("other", long_llama, max_replicas=1, downscale_delay_s=600),
    }


@pytest.fixture(scope="module")
def port(shared_ray, models, tmp_path_factory):
    args = {"gateways": 2, "grpc_port": GRPC_PORT, "models": list(models.values())}
    path = tmp_path_factory.mktemp("config") / "serve.yaml"
    path.write_text(yaml.dump({"applications": [{"import_path": IMPORT_PATH, "args": args}]}))
    with serving("--config", path, "--address", shared_ray.address, port=shared_ray.port):
        yield shared_ray.port
    assert serve.status().applications == {}


@pytest.fixture
async def client(port):
    async with client_for(port, openai.AsyncOpenAI) as client:
        yield client


async def replicas(port, count, model="m"):
    await eventually(
        lambda: metric(port, "replicas", model_name=model), lambda now: now == count, 0.5
    )


async def ask(client, model="m"):
    reply = await client.completions.create(model=model, prompt=SECRET, max_tokens=5, temperature=0)
    return reply.choices[0].text


def start_streams(client, count, model="m"):
    calls = (client.completions.create(model=model, prompt="a", **ENDLESS) for _ in range(count))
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
async def streaming(client, model="m"):
    """Yields the replica of a stream, which must neither fail nor end inside the block."""

    async def read():
        async for _ in stream.response.aiter_bytes():  # parsing would take a whole core
            await asyncio.sleep(0.2)

    async with await client.completions.create(model=model, prompt=SECRET, **ENDLESS) as stream:
        reader = asyncio.create_task(read())
        yield stream.response.headers["x-octavo-replica"]
        assert not reader.done()
        reader.cancel()


async def test_from_zero_to_two_and_back_with_no_failure_while_a_burst_is_refused(client, port):
    """The burst goes to another model, while a replica outlasts Serve's own drain period.

    The engines are suspended during each wait, since an endless stream takes a whole core.
    """
    assert [model.id async for model in client.models.list()] == ["m", "crowded", "other"]
    assert await client.get(f"http://127.0.0.1:{port}/health", cast_to=object) == {"status": "ok"}
    assert metric(port, "replicas") == 0

    expected = await ask(client)
    await replicas(port, 1)
    async with streaming(client) as first:
        with suspended(processes(ENGINE)):
            crowd = start_streams(client, 6)
            await replicas(port, 2)
        await asyncio.wait(crowd)  # all have a first token, though one replica has only four rows
        await eventually(lambda: metric(port, "requests_moved_total"), bool, 0.2)
        async with streaming(client) as second:
            assert first != second
            assert await hang_up(crowd) == []
            engines = processes(ENGINE)
            with suspended(engines):
                await replicas(port, 1)  # one of the two streams is now on a draining replica
            for _ in range(4):
                assert await ask(client) == expected
            with suspended(engines):
                outlasting = asyncio.sleep(SERVES_OWN_DRAIN_S + 2)
                _, refusals = await asyncio.gather(outlasting, send_a_burst(client, port))
            for _ in range(4):  # whichever gateway answers
                assert await ask(client) == await ask(client, "crowded") == expected
            assert all(map(is_alive, engines))
    await replicas(port, 0)
    assert (metric(port, "failovers_total"), metric(port, "requests_failed_total")) == (0, 0)

    assert {refusal.status_code for refusal in refusals} == {429}
    assert all(1 <= int(refusal.response.headers["retry-after"]) <= 60 for refusal in refusals)
    await replicas(port, 0, "crowded")  # so the burst left nothing behind
    assert metric(port, "requests_rejected_total") == len(refusals)


async def send_a_burst(client, port):
    """To a model without replicas. Hangs up once one runs, and returns the refusals."""
    calls = start_streams(client, 60, "crowded")
    await eventually(lambda: sum(call.done() for call in calls), lambda done: done >= 44, 0.1)
    await eventually(lambda: metric(port, "num_requests_running", model_name="crowded"), bool, 0.5)
    return await hang_up(calls)


async def test_another_model_its_metrics_and_its_logs(shared_ray, client, port):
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
            0.2,
        )
    text = metrics_text(port)
    assert len(set(re.findall(r'gateway="(\w+)"', text))) == 2
    dashboard = json.loads((Path(__file__).parents[2] / "configs/grafana.json").read_text())
    assert set(re.findall(r"octavo:\w+", str(dashboard))) <= set(re.findall(r"octavo:\w+", text))

    logs = shared_ray.logs()
    assert all(f"request {reply.id}-0 finished" in logs for reply in replies)
    assert SECRET not in logs
    with pytest.raises(openai.BadRequestError, match="must be given"):
        await client.completions.create(model=None, prompt="a")


def num_gateways_with_grpc_clients():
    pids = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "Gateway" in str(process.cmdline()):
                connections = process.net_connections()
                if any(each.raddr and each.laddr.port == GRPC_PORT for each in connections):
                    pids.add(process.pid)
    return len(pids)


def test_a_grpc_stop_sent_to_one_gateway_ends_a_call_on_another(port):
    def connect():
        own_connection = [("grpc.use_local_subchannel_pool", 1)]
        client = triton.InferenceServerClient(f"127.0.0.1:{GRPC_PORT}", channel_args=own_connection)
        assert clients.enter_context(client).is_server_live()
        return client

    with ExitStack() as clients:
        caller = connect()
        for _ in range(50):  # the kernel deals each connection to either gateway
            stopper = connect()
            if num_gateways_with_grpc_clients() == 2:
                break
        else:
            pytest.fail("every connection went to the same gateway")

        with grpc_stream(caller) as results:
            inputs = tensors([1], ENDLESS["max_tokens"], streaming=True)
            caller.async_stream_infer("other", inputs, request_id="long")
            first = results.get()
            stopper.infer("other", stop_tensors(), request_id="long")

    replies = filter(None, map(arrays, [first, *results.queue]))
    assert 0 < sum(reply["sequence_length"].item() for reply in replies) < ENDLESS["max_tokens"]


async def test_a_rolling_update_drains(models, client):
    updated = models["other"] | {"engine": ENGINE_OPTIONS | {"max_model_len": 99_000}}

    async def limit():
        assert await ask(client, "other") == expected
        return [model.max_model_len async for model in client.models.list()]

    expected = await ask(client, "other")
    [old_engine] = processes(ENGINE)
    old_engine.nice(19)  # or the endless stream would take a core from the update
    async with streaming(client, "other"):
        serve.run_many(
            [serve.RunTarget(build_app({"models": [updated]}), "octavo")],
            wait_for_ingress_deployment_creation=False,
            wait_for_applications_running=False,
        )
        await eventually(limit, lambda now: now == [99_000], 0.5)
