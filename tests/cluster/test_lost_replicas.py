"""Two tensor-parallel groups of gpt2 on a real Ray with logical GPUs, and things that die."""

import asyncio
from collections import Counter
from functools import partial

import openai
import pytest
import tritonclient.grpc as triton
from ray import serve

from octavo.cluster.application import build_app
from octavo.cluster.config.options import ModelConfig
from tests.support import peft_oracle, streams
from tests.support.local_server import client_for, free_port
from tests.support.names import GPT2
from tests.support.ray_nodes import SMALL, metric, processes, ray_nodes, start_serve
from tests.support.serving import is_alive
from tests.support.tiny_models import random_prompts
from tests.support.triton_client import infer
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.ray]

ENGINE, WORKER = "octavo.replicas.process.main", "octavo.engine.ranks.workers"
NUM_STREAMS = 32
SILENCE_TIMEOUT_S = ModelConfig(model=GPT2).silence_timeout_s
GRPC_PORT = free_port()

run_streams = partial(streams.run_streams, count=NUM_STREAMS, max_tokens=20)


@pytest.fixture(scope="module")
def cluster():
    with ray_nodes() as nodes:
        port = start_serve()
        worker = nodes.add_node(num_cpus=4, num_gpus=4, **SMALL)
        nodes.wait_for_nodes()
        engine = {"tensor_parallel_size": 2, "num_kv_blocks": 256, "stall_timeout_s": 20}
        args = {"model": GPT2, "served_model_name": "m", "replicas": 2, "engine": engine}
        serve.run(build_app(args | {"grpc_port": GRPC_PORT}), name="octavo")
        yield nodes, worker, port


@pytest.fixture
async def port(cluster):
    """Once both replicas are up and trusted."""
    port = cluster[2]
    await eventually(lambda: metric(port, "replicas") == len(processes(ENGINE)) == 2, bool, 0.2)
    return port


@pytest.fixture(scope="module")
def undisturbed(cluster):
    return asyncio.run(run_streams(cluster[2]))


@pytest.fixture(scope="module", autouse=True)
def adapted(cluster):
    """An adapter that is sent once, before any replica is lost."""
    peer = peft_oracle.with_lora(GPT2, std=0.02)
    weights, config = peft_oracle.as_nvidia_tensors(peer)
    with triton.InferenceServerClient(f"127.0.0.1:{GRPC_PORT}") as client:
        infer(client, [1], 1, lora_task_id=7, lora_weights=weights, lora_config=config)
    return peer


def test_groups_get_disjoint_gpus(cluster):
    devices = [engine.environ()["CUDA_VISIBLE_DEVICES"].split(",") for engine in processes(ENGINE)]
    assert [len(each) for each in devices] == [2, 2]
    assert sorted(devices[0] + devices[1]) == ["0", "1", "2", "3"]


@pytest.mark.parametrize("fault", ["engine", "rank", "frozen rank", "replica"])
async def test_streams_survive(undisturbed, port, fault):
    engine = processes(ENGINE)[0]
    [rank], replica = engine.children(), engine.parent()
    disturb = {"engine": engine.kill, "rank": rank.kill, "frozen rank": rank.suspend}
    before = metric(port, "failovers_total")

    assert await run_streams(port, disturb.get(fault, replica.kill)) == undisturbed
    assert 0 < metric(port, "failovers_total") - before < NUM_STREAMS
    await eventually(lambda: [p for p in (engine, rank, replica) if is_alive(p)], lambda x: not x)


async def test_scorers_that_share_a_prefix_use_both_replicas_the_new_one_too(port):
    async def score(client, index):
        response = await client.completions.with_raw_response.create(
            model="m", prompt=[*shared, index], max_tokens=0, echo=True, logprobs=0
        )
        return response.headers["x-octavo-replica"]

    [shared] = random_prompts(512)
    async with client_for(port, openai.AsyncOpenAI) as client:
        counts = Counter(await asyncio.gather(*(score(client, index) for index in range(64))))
    assert len(counts) == 2
    assert min(counts.values()) >= 16


async def test_a_replica_that_never_took_a_request_costs_it_no_failover(undisturbed, port):
    """As on a lost host with many replicas, where each retry could meet another of them."""
    replicas = [engine.parent() for engine in processes(ENGINE)]
    before = metric(port, "failovers_total")
    await run_streams(port, max_tokens=1)  # Serve does not probe a replica that has just answered
    for replica in replicas:
        replica.suspend()
        asyncio.get_running_loop().call_later(1.5 * SILENCE_TIMEOUT_S, replica.resume)

    assert await run_streams(port) == undisturbed
    assert metric(port, "failovers_total") == before


async def test_streams_survive_their_node(cluster, undisturbed, port):
    nodes, worker, _ = cluster
    doomed = processes(ENGINE) + processes(WORKER)
    nodes.add_node(num_cpus=2, num_gpus=2, **SMALL)
    before = metric(port, "failovers_total")
    assert await run_streams(port, lambda: nodes.remove_node(worker, False)) == undisturbed
    assert metric(port, "failovers_total") > before
    assert list(filter(is_alive, doomed)) == []


def test_a_lora_id_works_on_a_replica_that_started_later(adapted):
    [prompt] = random_prompts(20)
    wanted = {"return_log_probs": True, "exclude_input_in_output": True}
    with triton.InferenceServerClient(f"127.0.0.1:{GRPC_PORT}") as client:
        result = infer(client, prompt, lora_task_id=7, **wanted)
    expected = peft_oracle.logprobs(adapted, prompt, result["output_ids"][0].tolist())
    assert result["output_log_probs"][0].tolist() == pytest.approx(expected, abs=1e-3)
