"""A trainer's updates on a real Ray. One replica is on the head node, and one on another."""

import asyncio
import json
import os
import shutil
import signal
from collections import Counter
from itertools import count
from pathlib import Path
from typing import NamedTuple

import openai
import pytest
import torch
from ray import serve
from safetensors.torch import save

from octavo.replicas.serve.ray_internals import scratch_folder
from tests.support.checkpoints import tensors_in, trained
from tests.support.local_server import client_for, http_for
from tests.support.ray_nodes import ENGINE, metric, processes, suspended
from tests.support.rollouts import (
    assert_made_by,
    assert_reply_matches,
    begin_push,
    files_in,
    from_disk,
    push,
    rollout,
)
from tests.support.tiny_models import random_prompts
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.ray]

PROMPTS = random_prompts(20, 33, 50, 64)  # few, so that stale blocks would be found
LONG = 4000  # tokens, which outlast the check of an update many times over
LAST = "model.layers.1.mlp.down_proj.weight"


class Outcome(NamedTuple):
    prompt: list
    oldest_allowed: int  # the last update that had been answered when the request was sent
    replica: str
    parts: list  # a reply, or a stream's chunks
    error: Exception | None = None


@pytest.fixture(scope="module")
def folders(long_llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("steps")
    steps = {str(step): trained(long_llama, step, root / str(step)) for step in range(1, 24)}
    return steps | {"default": long_llama}


@pytest.fixture(scope="module")
def port(shared_ray, long_llama):
    args = {
        "model": long_llama,
        "served_model_name": "m",
        "replicas": 2,
        "cpus_per_replica": 3,
        "routing": "round_robin",
        "enable_rl": True,
        "engine": {"device": "cpu", "max_model_len": 4096, "num_kv_blocks": 1024},
    }
    with shared_ray.node(num_cpus=3), shared_ray.application(args) as port:
        yield port
    assert copies() == []


@pytest.fixture
async def http(port):
    await both_are_up(port)
    with client_for(port) as client, http_for(client) as http:
        yield http


def copies():
    return files_in(scratch_folder())


async def both_are_up(port):
    await eventually(lambda: metric(port, "replicas") == len(processes(ENGINE)) == 2, bool, 0.5)


async def assert_both_serve(port, folders, version):
    replicas = set()
    async with client_for(port, openai.AsyncOpenAI) as client, asyncio.timeout(120):
        while len(replicas) < 2:
            raw = await client.completions.with_raw_response.create(**rollout(PROMPTS[0], 3))
            assert raw.parse().weight_version == version
            assert_reply_matches(folders, PROMPTS[0], raw.parse())
            replicas.add(raw.headers["x-octavo-replica"])


async def send(client, prompt, oldest_allowed, **options):
    raw = await client.completions.with_raw_response.create(**rollout(prompt, **options))
    outcome = Outcome(prompt, oldest_allowed, raw.headers["x-octavo-replica"], [])
    if not options.get("stream"):
        return outcome._replace(parts=[raw.parse()])
    try:
        async for chunk in raw.parse():
            outcome.parts.append(chunk)
    except openai.APIError as error:
        return outcome._replace(error=error)
    return outcome


def assert_true_to_its_version(folders, outcome):
    [version] = {part.weight_version for part in outcome.parts}
    assert int(version.replace("default", "0")) >= outcome.oldest_allowed
    choices = [choice for part in outcome.parts for choice in part.choices]
    for index in {choice.index for choice in choices}:
        own = [choice for choice in choices if choice.index == index]
        token_ids = [token_id for choice in own for token_id in choice.token_ids]
        logprobs = [logprob for choice in own for logprob in choice.logprobs.token_logprobs]
        assert_made_by(folders[version], outcome.prompt, token_ids, logprobs)


async def test_twenty_updates_under_load_with_an_engine_killed_in_one(
    port, http, folders, tmp_path
):
    async def load(number):
        for turn in count(number):
            if answered == 20:
                return
            options = {"max_tokens": 60, "stream": number % 2 == 0, "n": 1 + number % 3 // 2}
            outcomes.append(await send(client, PROMPTS[turn % 4], answered, **options))

    def update(step):
        if step % 2:
            return push(http, tensors_in(folders[str(step)]), step)
        folder = shutil.copytree(folders[str(step)], tmp_path / "checkpoint")
        response = from_disk(http, folder, step)
        shutil.rmtree(folder)
        return response

    answered = 0
    outcomes = []
    async with client_for(port, openai.AsyncOpenAI) as client, asyncio.TaskGroup() as tasks:
        for number in range(8):
            tasks.create_task(load(number))
        for step in range(1, 21):
            await eventually(lambda: len(outcomes), len(outcomes).__lt__)
            doomed = processes(ENGINE)[:1] if step == 10 else []
            with suspended(doomed):  # so that the update cannot end before the kill
                updating = asyncio.create_task(asyncio.to_thread(update, step))
                for engine in doomed:
                    await eventually(copies, lambda found: len(found) > 1)
                    engine.kill()
            assert (await updating).json()["success"]
            answered = step

    await both_are_up(port)
    await assert_both_serve(port, folders, "20")
    assert metric(port, "failovers_total") > 0
    failed = [outcome for outcome in outcomes if outcome.error is not None]
    survivors = {outcome.replica for outcome in outcomes if outcome.oldest_allowed > 10}
    assert survivors.isdisjoint(outcome.replica for outcome in failed)
    for outcome in sorted(outcomes, key=lambda outcome: outcome.parts[0].weight_version):
        assert_true_to_its_version(folders, outcome)


async def test_bad_updates_leave_both_on_the_old_version(port, http, folders, tmp_path):
    assert from_disk(http, folders["20"], "20").is_success
    good = tensors_in(folders["21"])
    truncated = shutil.copytree(folders["21"], tmp_path / "truncated")
    os.truncate(truncated / "model.safetensors", 50_000)
    refusals = {
        "model.safetensors is damaged": from_disk(http, truncated, "21"),
        "lacks the weight": push(http, {k: v for k, v in good.items() if k != LAST}, "21"),
        "unexpected weights: extra": push(http, good | {"extra": torch.ones(1)}, "21"),
        "has shape (1, 72)": push(http, good | {LAST: torch.ones(1, 72)}, "21"),
    }
    for message, response in refusals.items():
        assert response.status_code == 400
        assert message in response.json()["message"]
    content = save(good) + bytes(2**23)  # enough to be passed on
    with begin_push(port, content, len(content) + 1):
        await eventually(copies, lambda found: len(found) == 2)
    await eventually(copies, lambda found: len(found) == 1)
    await assert_both_serve(port, folders, "20")


async def test_a_lost_replicas_requests_never_go_on_under_other_weights(port, http, folders):
    """One engine is draining when it dies, and the other has switched."""

    def num_begun():
        return metric(port, "time_to_first_token_seconds_count")

    def committed_version():
        [state] = files_in(scratch_folder(), "wanted.json")
        return json.loads(Path(state).read_text())["version"]["label"]

    assert from_disk(http, folders["20"], "20").is_success
    async with client_for(port, openai.AsyncOpenAI) as client:
        sending = []
        for stream in (True, True, False, False):  # in turn, so each replica has one of each
            before = num_begun()
            request = send(client, PROMPTS[0], 20, max_tokens=LONG, stream=stream)
            sending.append(asyncio.create_task(request))
            await eventually(num_begun, before.__lt__)
        updating = asyncio.create_task(asyncio.to_thread(from_disk, http, folders["21"], "21"))
        await eventually(committed_version, "21".__eq__)
        doomed = processes(ENGINE)[0]
        with suspended([doomed]):
            await eventually(lambda: sum(task.done() for task in sending) >= 2, bool)
            await asyncio.sleep(1)
            doomed.kill()
        outcomes = await asyncio.gather(*sending)
    assert (await updating).is_success

    [error] = [outcome.error for outcome in outcomes if outcome.error is not None]
    assert "the weights that began this request were replaced" in str(error)
    replies = [outcome.parts[0] for outcome in outcomes[2:]]
    assert Counter(reply.weight_version for reply in replies) == {"20": 1, "21": 1}
    assert [reply.usage.completion_tokens for reply in replies] == [LONG, LONG]
    for outcome in outcomes:
        assert_true_to_its_version(folders, outcome)


async def test_the_weights_outlive_their_coordinator(port, http, folders):
    assert from_disk(http, folders["21"], "21").is_success
    details = serve.context._get_global_client().get_serve_details()
    deployments = details["applications"]["octavo"]["deployments"]
    [name] = [name for name in deployments if name.endswith("coordinator")]
    os.kill(deployments[name]["replicas"][0]["pid"], signal.SIGKILL)
    processes(ENGINE)[0].kill()
    await eventually(lambda: metric(port, "replicas"), (2.0).__gt__, 0.1)
    await both_are_up(port)
    await assert_both_serve(port, folders, "21")
    assert from_disk(http, folders["22"], "22").is_success
    await assert_both_serve(port, folders, "22")
