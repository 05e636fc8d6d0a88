"""Two tensor-parallel replicas on a real Ray with logical GPUs, and things that die.

The tests run in this order, so that as few replicas as possible have to start.
"""

import asyncio
from collections import defaultdict
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import openai
import psutil
import pytest
import ray
import tritonclient.grpc as triton
from ray import serve

from octavo.bench.server import free_port
from octavo.engine.commands import ResetCache
from tests.support import peft_oracle, streams
from tests.support.local_server import client_for
from tests.support.ray_nodes import ENGINE, metric, processes, suspended
from tests.support.serving import is_alive
from tests.support.tiny_models import random_prompts
from tests.support.triton_client import infer
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.ray]

WORKER = "octavo.engine.ranks.workers"
NUM_STREAMS = 32
SILENCE_TIMEOUT_S = 5
GRPC_PORT = free_port()

# Long enough that the streams which began last are far from their end when a fault comes.
run_streams = partial(streams.run_streams, count=NUM_STREAMS, max_tokens=200)


class Replica(NamedTuple):
    actor: psutil.Process
    engine: psutil.Process
    worker_rank: psutil.Process


@pytest.fixture(scope="module")
def add_node(shared_ray):
    """The nodes stay until the application is deleted."""
    with ExitStack() as nodes:
        yield lambda gpus: nodes.enter_context(shared_ray.node(num_cpus=gpus, num_gpus=gpus))


@pytest.fixture(scope="module")
def first_node(add_node):
    return add_node(gpus=4)


@pytest.fixture(scope="module")
def port(shared_ray, first_node, long_llama):
    args = {
        "model": long_llama,
        "served_model_name": "m",
        "replicas": 2,
        "silence_timeout_s": SILENCE_TIMEOUT_S,
        "grpc_port": GRPC_PORT,
        "engine": {
            "tensor_parallel_size": 2,
            "max_model_len": 1024,
            "num_kv_blocks": 1024,
            "stall_timeout_s": 10,
        },
    }
    with shared_ray.application(args) as port:
        yield port


@pytest.fixture
async def replicas(port):
    """Oldest first, once both are up and trusted."""
    await eventually(lambda: metric(port, "replicas") == len(processes(ENGINE)) == 2, bool, 0.5)
    return [Replica(engine.parent(), engine, *engine.children()) for engine in processes(ENGINE)]


@pytest.fixture(scope="module")
def undisturbed(port):
    return asyncio.run(run_streams(port))


@pytest.fixture(scope="module", autouse=True)
def adapted(port, long_llama):
    """An adapter that is sent once, before any replica is lost."""
    peer = peft_oracle.with_lora(long_llama)
    weights, config = peft_oracle.as_nvidia_tensors(peer)
    with triton.InferenceServerClient(f"127.0.0.1:{GRPC_PORT}") as client:
        infer(client, [1], 1, lora_task_id=7, lora_weights=weights, lora_config=config)
    return peer


async def assert_streams_survive(fault, replica, port, undisturbed):
    before = metric(port, "failovers_total")
    assert await run_streams(port, fault) == undisturbed
    assert 0 < metric(port, "failovers_total") - before < NUM_STREAMS
    await eventually(lambda: list(filter(is_alive, replica)), lambda alive: not alive, 0.1)


def running_actors():
    """Of the model's replicas. Ray's own list of actors would also hold those that are dying."""
    details = serve.context._get_global_client().get_serve_details()
    deployments = details["applications"]["octavo"]["deployments"]
    [model] = deployments.keys() - {"Gateway"}
    return [
        ray.get_actor(replica["actor_name"], namespace="serve")
        for replica in deployments[model]["replicas"]
        if replica["state"] == "RUNNING"
    ]


async def score_at_once(port, replicas, prefix, count):
    """Each replica's cached tokens, per request. They pile up before any is answered."""

    async def score(index):
        return await client.completions.with_raw_response.create(
            model="m", prompt=[*prefix, index], max_tokens=0, echo=True, logprobs=0
        )

    async def num_routed():
        return sum([await actor.get_num_ongoing_requests.remote() for actor in actors])

    actors = await asyncio.to_thread(running_actors)
    async with client_for(port, openai.AsyncOpenAI) as client:
        with suspended([replica.engine for replica in replicas]):
            responses = asyncio.gather(*map(score, range(count)))
            # A replica stops answering once its suspended engine's socket is full.
            with suppress(TimeoutError):
                await asyncio.wait_for(eventually(num_routed, lambda now: now == count, 0.05), 3)
        cached = defaultdict(list)
        for response in await responses:
            details = response.parse().usage.prompt_tokens_details
            cached[response.headers["x-octavo-replica"]].append(details.cached_tokens)
    return cached


def test_groups_get_disjoint_gpus(port):
    devices = [engine.environ()["CUDA_VISIBLE_DEVICES"].split(",") for engine in processes(ENGINE)]
    assert [len(each) for each in devices] == [2, 2]
    assert sorted(devices[0] + devices[1]) == ["0", "1", "2", "3"]


async def test_reset_cache_reaches_both_ranks_of_both_replicas(port, replicas):
    async def least_cached():
        cached = await score_at_once(port, replicas, prefix, 32)
        return {replica: min(counts) for replica, counts in cached.items()}

    [prefix] = random_prompts(128, seed=1)
    cold = await least_cached()
    assert list(cold.values()) == [0, 0]
    assert await least_cached() == dict.fromkeys(cold, 128)

    gateway = await asyncio.to_thread(serve.get_app_handle, "octavo")
    reply = await gateway.control.remote("m", ResetCache())

    reached = {(info.replica, info.rank) for info in reply.ranks}
    assert reached == {(name, rank) for name in cold for rank in (0, 1)}
    expected = [(0, replica.engine.pid) for replica in replicas]
    expected += [(1, replica.worker_rank.pid) for replica in replicas]
    assert sorted((info.rank, info.pid) for info in reply.ranks) == sorted(expected)
    assert await least_cached() == cold
    assert all(is_alive(process) for replica in replicas for process in replica)


@pytest.mark.parametrize("fault", ["engine", "rank", "frozen rank"])
async def test_streams_survive(undisturbed, port, replicas, fault):
    oldest = replicas[0]
    faults = {
        "engine": oldest.engine.kill,
        "rank": oldest.worker_rank.kill,
        "frozen rank": oldest.worker_rank.suspend,
    }
    await assert_streams_survive(faults[fault], oldest, port, undisturbed)


async def test_scorers_that_share_a_prefix_use_both_replicas_the_new_one_too(port, replicas):
    [prefix] = random_prompts(512)
    cached = await score_at_once(port, replicas, prefix, 64)
    assert len(cached) == 2
    assert min(map(len, cached.values())) >= 16


async def test_a_replica_that_never_took_a_request_costs_it_no_failover(
    undisturbed, port, replicas
):
    """As on a lost host with many replicas, where each retry could meet another of them."""
    before = metric(port, "failovers_total")
    await run_streams(port, max_tokens=1)  # Serve does not probe a replica that has just answered
    with suspended([replica.actor for replica in replicas]):
        running = asyncio.create_task(run_streams(port))
        await asyncio.sleep(1.5 * SILENCE_TIMEOUT_S)

    assert await running == undisturbed
    assert metric(port, "failovers_total") == before


async def test_streams_survive_their_replica(undisturbed, port, replicas):
    await assert_streams_survive(replicas[0].actor.kill, replicas[0], port, undisturbed)


async def test_streams_survive_their_node(shared_ray, first_node, add_node, undisturbed, port):
    """Every replica is lost, so the streams wait for one on a node that comes later."""

    def replace_the_node():
        shared_ray.kill(first_node)
        add_node(gpus=2)

    doomed = processes(ENGINE) + processes(WORKER)
    before = metric(port, "failovers_total")
    assert await run_streams(port, replace_the_node) == undisturbed
    assert metric(port, "failovers_total") > before
    assert doomed
    assert list(filter(is_alive, doomed)) == []


def test_a_lora_id_works_on_a_replica_that_started_later(adapted):
    [prompt] = random_prompts(20)
    wanted = {"return_log_probs": True, "exclude_input_in_output": True}
    with triton.InferenceServerClient(f"127.0.0.1:{GRPC_PORT}") as client:
        result = infer(client, prompt, lora_task_id=7, **wanted)
    expected = peft_oracle.logprobs(adapted, prompt, result["output_ids"][0].tolist())
    assert result["output_log_probs"][0].tolist() == pytest.approx(expected, abs=1e-3)
