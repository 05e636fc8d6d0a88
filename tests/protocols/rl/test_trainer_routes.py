import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from queue import SimpleQueue

import httpx2 as httpx
import numpy as np
import openai
import pytest
import torch
import tritonclient.grpc as triton
from safetensors.torch import save

from octavo.bench.server import free_port
from octavo.calls.catalog import Catalog
from octavo.calls.errors import ReplicaLostError
from octavo.cluster.config.options import ServeConfig
from octavo.protocols.app import create_app
from tests.support import oracle, peft_oracle
from tests.support.checkpoints import tensors_in, trained
from tests.support.local_server import LocalPool, http_for, local_server
from tests.support.rollouts import (
    AS_BYTES,
    PUSH,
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

[PROMPT] = random_prompts(20)
LAST = "model.layers.1.mlp.down_proj.weight"
GRPC_PORT = free_port()
MAX_BODY_BYTES = 2**16  # less than the model


@pytest.fixture(scope="module")
def folders(long_llama, tmp_path_factory):
    return {"old": long_llama, "new": trained(long_llama, 1, tmp_path_factory.mktemp("r") / "new")}


@pytest.fixture(scope="module")
def server(long_llama):
    serving = {"enable_rl": True, "api_key": "unused", "max_body_bytes": MAX_BODY_BYTES}
    serving |= {"logprobs_mode": "processed_logprobs", "grpc_port": GRPC_PORT}
    with local_server(long_llama, serving, num_kv_blocks=4096) as client:
        yield client


@pytest.fixture
def http(server, folders):
    with http_for(server) as http:
        assert from_disk(http, folders["old"], "old").is_success
        yield http
        assert http.post("/resume").json() == {"status": "resumed"}
        assert http.post("/wake_up").json()["status"] == "awake"


def copies(server):
    return files_in(server.scratch)


def routes(**options):
    config = ServeConfig.parse({"model": "m", **options})
    paths = create_app(Catalog([]), config, bytes).openapi()["paths"]
    return {(verb, path) for path, verbs in paths.items() for verb in verbs}


def test_the_routes_are_off_by_default_and_behind_the_key(http):
    added = routes(enable_rl=True) - routes()
    assert len(added) == 12
    for verb, path in added:
        assert httpx.request(verb, http.base_url.join(path)).status_code == 401


def test_a_web_page_cannot_pause_the_server(http):
    assert http.post("/pause", headers={"origin": "https://example.com"}).status_code == 403
    assert http.get("/is_paused").json() == {"is_paused": False}
    assert http.post(PUSH, content=b"").status_code == 400


def test_every_kind_of_reply_names_the_new_weights(server, http, folders):
    reply = push(http, tensors_in(folders["new"]), "new").json()
    assert (reply["success"], reply["num_paused_requests"]) == (True, 0)
    assert http.get("/weight_info").json() == {"weight_version": "new"}
    assert len(copies(server)) == 1

    assert_reply_matches(folders, PROMPT, server.completions.create(**rollout(PROMPT, 5, n=2)))
    options = {"max_tokens": 3, "stream": True, "stream_options": {"include_usage": True}}
    messages = [{"role": "user", "content": "Hi"}]
    chunks = list(server.chat.completions.create(model="m", messages=messages, seed=0, **options))
    assert {chunk.weight_version for chunk in chunks} == {"new"}
    assert chunks[-2].choices[0].weight_versions == [{"version": "new", "start": 0, "end": 3}]
    for path in ("/generate", "/v1/perplexity"):
        assert http.post(path, json={"prompt": PROMPT}).json()["weight_version"] == "new"


@pytest.mark.parametrize("num_samples", [1, 2])
def test_an_unstreamed_grpc_request_starts_again_on_new_weights(
    server, http, folders, monkeypatch, num_samples
):
    async def lost_in_an_update(pool, request, timeout_s, destination, send_slots):
        async with aclosing(generate(pool, request, timeout_s, destination, send_slots)) as stream:
            async for progress in stream:
                yield progress
                if progress.deltas[0].weight_version == "old":
                    break
            else:
                return
        await asyncio.to_thread(from_disk, http, folders["new"], "new")
        raise ReplicaLostError("lost")

    generate = LocalPool.generate
    monkeypatch.setattr(LocalPool, "generate", lost_in_an_update)
    values = {"input_ids": 1, "input_lengths": 1, "request_output_len": 500, "min_tokens": 500}
    inputs = []
    for name, value in (values | {"num_return_sequences": num_samples}).items():
        inputs.append(triton.InferInput(name, [1, 1], "INT32"))
        inputs[-1].set_data_from_numpy(np.full((1, 1), value, np.int32))
    answers = SimpleQueue()
    with triton.InferenceServerClient(f"127.0.0.1:{GRPC_PORT}") as grpc:
        key = {"authorization": "Bearer unused"}
        grpc.start_stream(lambda result, error: answers.put(result or error), headers=key)
        grpc.async_stream_infer("m", inputs)
        for _ in range(num_samples):
            response = answers.get(timeout=60).get_response()
            assert response.parameters["weight_version"].string_param == "new"


@pytest.mark.parametrize(
    ("changes", "keep", "message"),
    [
        ({}, slice(-9), "pushed.safetensors is damaged"),
        ({}, slice(0), "pushed.safetensors is damaged"),
        ({LAST: None}, slice(None), f"lacks the weight {LAST}"),
        ({"extra": torch.ones(1)}, slice(None), "unexpected weights: extra"),
        ({LAST: torch.ones(1, 72)}, slice(None), f"{LAST} has shape (1, 72)"),
    ],
)
def test_a_bad_push_is_refused(server, http, folders, changes, keep, message):
    tensors = {k: v for k, v in (tensors_in(folders["new"]) | changes).items() if v is not None}
    response = push(http, tensors, "new", keep)
    assert (response.status_code, response.json()["success"]) == (400, False)
    assert message in response.json()["message"]
    assert str(server.scratch) not in response.text
    assert server.completions.create(**rollout(PROMPT, 1)).weight_version == "old"
    assert len(copies(server)) == 1


def test_a_pickle_is_never_loaded_from_a_body(http, folders, tmp_path):
    torch.save(tensors_in(folders["new"]), tmp_path / "pytorch_model.bin")
    content = (tmp_path / "pytorch_model.bin").read_bytes()
    assert "not a safetensors" in http.post(PUSH, content=content, headers=AS_BYTES).text


async def test_a_client_that_leaves_in_a_push_leaves_nothing(server, http, folders, monkeypatch):
    monkeypatch.setattr("octavo.cluster.rl.control.PIECE_BYTES", 1)
    content = save(tensors_in(folders["new"]))
    with begin_push(http.base_url.port, content, len(content) + 1):  # though the file is whole
        await eventually(lambda: len(copies(server)) == 2, bool)
    await eventually(lambda: len(copies(server)) == 1, bool)
    assert server.completions.create(**rollout(PROMPT, 1)).weight_version == "old"


def test_a_push_is_bounded_by_the_models_size(server, http):
    with begin_push(http.base_url.port, b"", 10**12) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    chunks = (bytes(MAX_BODY_BYTES) for _ in range(6))
    assert http.post(PUSH, content=chunks, headers=AS_BYTES).status_code == 413
    assert len(copies(server)) == 1


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/pause?mode=stop", None, "mode"),
        ("/pause?wait_for_inflight_requests=true", None, "wait_for_inflight_requests"),
        ("/sleep?level=3", None, "level"),
        ("/wake_up?tags=cache", None, "tags"),
        ("/update_weights_from_disk", {}, "model_path"),
        ("/update_weights_from_disk", {"model_path": "\0"}, None),
        ("/update_weights_from_disk", {"model_path": "x" * 5000}, None),
        ("/update_weights_from_disk", {"model_path": "", "weight_version": ""}, "weight_version"),
        ("/inference/v1/generate", {"token_ids": [999]}, "token_ids"),
        ("/inference/v1/generate", {"token_ids": [1], "features": {}}, "features"),
        ("/inference/v1/generate", {"token_ids": [1], "sampling_params": {"top_pp": 1}}, "top_pp"),
        ("/inference/v1/generate", {"token_ids": [1], "sampling_params": {"stream": 1}}, "stream"),
    ],
)
def test_bad_input_is_named(http, path, body, param):
    response = http.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_tokens_in_and_tokens_out(http, folders):
    sampling = {"n": 2, "max_tokens": 5, "seed": 0, "logprobs": 2, "prompt_logprobs": 0}
    body = {"token_ids": PROMPT, "sampling_params": sampling | {"output_kind": 2}}
    reply = http.post("/inference/v1/generate", json=body).json()
    assert (reply["weight_version"], len(reply["prompt_logprobs"])) == ("old", len(PROMPT))
    for choice in reply["choices"]:
        token_ids = choice["token_ids"]
        content = choice["logprobs"]["content"]
        assert [entry["token_id"] for entry in content] == token_ids
        assert_made_by(folders["old"], PROMPT, token_ids, [entry["logprob"] for entry in content])
        best = oracle.logits(folders["old"], PROMPT)[-1].topk(2).indices.tolist()
        assert {entry["token_id"] for entry in content[0]["top_logprobs"]} == {token_ids[0], *best}

    lines = http.post("/inference/v1/generate", json=body | {"stream": True}).text.split("\n\n")
    streamed = [[], []]
    for line in lines[:-2]:
        for choice in json.loads(line.removeprefix("data: "))["choices"]:
            streamed[choice["index"]] += choice["logprobs"]["content"]
    assert streamed == [choice["logprobs"]["content"] for choice in reply["choices"]]


def test_the_servers_logprobs_mode_is_only_a_default(server, http):
    def logprob(**extra):
        options = rollout(PROMPT, 1, extra_body={"top_k": 1, **extra})
        return server.completions.create(**options).choices[0].logprobs.token_logprobs[0]

    assert logprob() == 0 > logprob(logprobs_mode="raw_logprobs")
    assert logprob(top_k=0, beam_width=2) < 0
    config = http.get("/server_info?config_format=json").json()["vllm_config"]
    assert config["model_config"]["logprobs_mode"] == "processed_logprobs"
    assert config["model_config"]["dtype"] == "torch.float32"
    assert config["lora_config"] == {"max_loras": 8, "max_lora_rank": 64}


def test_a_pause_aborts_streams_and_refuses_requests(server, http):
    stream = server.completions.create(**rollout(PROMPT, 60_000, stream=True))
    next(stream)
    assert http.post("/pause").json() == {"status": "paused"}
    assert list(stream)[-1].choices[0].finish_reason == "abort"
    assert http.get("/is_paused").json() == {"is_paused": True}
    with pytest.raises(openai.InternalServerError, match=r"503.*paused"):
        server.completions.create(**rollout(PROMPT, 1))


def test_an_abort_ends_the_requests_that_an_update_waits_for(server, http, folders):
    stream = server.completions.create(**rollout(PROMPT, 60_000, stream=True))
    next(stream)
    with ThreadPoolExecutor() as threads:
        updating = threads.submit(from_disk, http, folders["new"], "new")
        time.sleep(0.3)
        assert http.get("/weight_info").json() == {"weight_version": "old"}
        assert http.post("/pause").is_success
    assert updating.result().is_success
    *_, end = stream
    assert (end.choices[0].finish_reason, end.weight_version) == ("abort", "old")


def test_an_adapter_is_loaded_while_requests_are_kept(server, http, long_llama):
    """As TRL's AsyncGRPOTrainer does it."""
    [lora, _] = peft_oracle.lora_requests(long_llama)
    assert http.post("/pause?mode=keep&clear_cache=false").is_success
    body = {"lora_name": "v1", "lora_path": str(lora.lora_path), "load_inplace": False}
    assert http.post("/v1/load_lora_adapter", json=body).is_success
    with ThreadPoolExecutor() as threads:
        queued = threads.submit(server.completions.create, **rollout(PROMPT, 2, model="v1"))
        while not server.engine.stats.num_waiting and not queued.done():
            time.sleep(0.01)
        assert not queued.done()
        assert http.post("/resume").is_success
    assert len(queued.result().choices[0].token_ids) == 2
    assert http.post("/v1/unload_lora_adapter", json={"lora_name": "v1"}).is_success


def test_sleep_and_waking_in_two_parts(server, http, folders):
    assert http.post("/sleep?level=2").json() == {"status": "sleeping", "level": 2}
    assert (copies(server), http.get("/health").status_code) == ([], 200)
    assert http.post("/wake_up?tags=weights").json() == {"status": "sleeping", "tags": ["weights"]}
    assert http.get("/is_sleeping").json() == {"is_sleeping": True}
    assert http.post("/wake_up?tags=kv_cache").json()["status"] == "awake"
    with pytest.raises(openai.InternalServerError, match=r"503.*no weights"):
        server.completions.create(**rollout(PROMPT, 1))
    assert from_disk(http, folders["new"], "new").is_success
    assert_reply_matches(folders, PROMPT, server.completions.create(**rollout(PROMPT, 3)))


def test_a_reset_empties_the_cache(server, http):
    def cached():
        reply = server.completions.create(**rollout(PROMPT, 1))
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(), cached()] == [0, 19]
    assert http.post("/reset_prefix_cache").json() == {"success": True}
    assert cached() == 0
