"""`octavo serve`, run as a user would."""

import asyncio
import os
import shutil
import signal
import socket
import ssl
import subprocess
from contextlib import ExitStack
from functools import partial
from ipaddress import ip_address

import httpx2 as httpx
import openai
import psutil
import pytest
import tritonclient.grpc as triton
import trustme
from tritonclient.utils import InferenceServerException

from octavo.bench.server import free_port
from tests.support import application, oracle
from tests.support.examples import examples, run
from tests.support.local_server import client_for, http_for
from tests.support.names import SMOL
from tests.support.ray_nodes import ENGINE
from tests.support.serving import SERVE, is_alive, serving
from tests.support.streams import health, run_streams
from tests.support.tiny_models import random_prompts
from tests.support.triton_client import arrays, infer, stream, streaming, tensors
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

GRPC_PORT = free_port()
SERVES_QUEUE_CACHE_S = 10  # after which its router asks the replicas again


def ctrl_c(server):
    os.killpg(server.pid, signal.SIGINT)  # a terminal signals the whole group


@pytest.fixture(scope="module")
def cluster():
    with serving("--replicas", "2", "--grpc-port", str(GRPC_PORT)) as cluster:
        yield cluster


@pytest.mark.ray
async def test_a_call_with_many_prompts_after_idleness(cluster):
    """The first test of this server, so that the others' oracle loads during the wait."""
    cluster[0].completions.create(model=SMOL, prompt=["a", "b"], max_tokens=1)
    loading = asyncio.to_thread(oracle.load, SMOL, "float32")
    await asyncio.gather(asyncio.sleep(SERVES_QUEUE_CACHE_S + 2), loading)
    async with client_for(cluster[0].base_url.port, openai.AsyncOpenAI) as client:
        complete = partial(client.completions.create, model=SMOL, max_tokens=1, timeout=60)
        replies = await asyncio.gather(complete(prompt=["a"] * 64), complete(prompt="b"))
    assert [len(reply.choices) for reply in replies] == [64, 1]


@pytest.mark.ray
def test_streamed_chat_with_logprobs(cluster):
    chunks = list(
        cluster[0].chat.completions.create(
            model=SMOL,
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            logprobs=True,
            top_logprobs=2,
            stream=True,
            extra_body={"return_token_ids": True},
        )
    )
    choices = [chunk.choices[0] for chunk in chunks]
    prompt, token_ids = (
        choices[0].prompt_token_ids,
        [i for choice in choices for i in choice.token_ids],
    )
    assert "Paris" in "".join(choice.delta.content for choice in choices)
    assert (token_ids, choices[-1].finish_reason) == (oracle.greedy(SMOL, prompt, 100), "stop")
    expected = (
        oracle.logits(SMOL, prompt + token_ids)[len(prompt) - 1 : -1].log_softmax(-1).amax(-1)
    )
    actual = [entry.logprob for choice in choices for entry in choice.logprobs.content]
    assert actual == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.ray
def test_prompts_are_scored_as_the_evaluation_harness_asks(cluster):
    prompts = random_prompts(20, 7, seed=1)
    reply = cluster[0].completions.create(
        model=SMOL, prompt=prompts, temperature=0, max_tokens=1, logprobs=1, echo=True
    )
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        logprobs = oracle.logits(SMOL, prompt).log_softmax(-1)
        expected = logprobs[range(len(prompt) - 1), prompt[1:]].tolist()
        assert choice.logprobs.token_logprobs[1:-1] == pytest.approx(expected, abs=1e-3)


@pytest.mark.ray
@pytest.mark.parametrize("form", ["text", "ids"])
def test_a_repeated_prefix_reaches_the_replica_that_holds_it(cluster, form):
    def send(prefix, tail):
        prompt = prefix + [tail] * 5 if form == "ids" else f"{prefix} {tail}"
        response = cluster[0].completions.with_raw_response.create(
            model=SMOL, prompt=prompt, max_tokens=1
        )
        return response.headers[
            "x-octavo-replica"
        ], response.parse().usage.prompt_tokens_details.cached_tokens

    prefixes = (
        random_prompts(300, 300, 300, 300)
        if form == "ids"
        else [f" {word}" * 300 for word in ("red", "green", "blue", "black")]
    )
    homes, cached = zip(*(send(prefix, 1) for prefix in prefixes), strict=True)
    assert (len(set(homes)), cached) == (2, (0, 0, 0, 0))
    for tail, index in enumerate([3, 3, 1, 0, 2, 0], start=2):
        assert send(prefixes[index], tail) == (homes[index], 300 if form == "ids" else 301)


@pytest.mark.ray
async def test_an_application_with_the_official_client(cluster):
    application.check_sync(cluster[0], SMOL)
    async with client_for(cluster[0].base_url.port, openai.AsyncOpenAI) as client:
        await application.check_async(client, SMOL)


@pytest.mark.ray
@pytest.mark.parametrize(
    ("page", "code"), examples("server"), ids=[p for p, _ in examples("server")]
)
def test_an_example_in_the_docs(cluster, page, code, capsys):
    run(code.replace(":8000", f":{cluster[0].base_url.port}").replace(":8001", f":{GRPC_PORT}"))
    assert capsys.readouterr().out.strip()


@pytest.mark.ray
def test_a_grpc_stream(cluster):
    [prompt] = random_prompts(9)
    with triton.InferenceServerClient(f"127.0.0.1:{GRPC_PORT}") as client:
        replies = stream(client, prompt, streaming=True)
    token_ids = [i for reply in replies for i in reply["output_ids"][0].tolist()]
    assert token_ids == oracle.greedy(SMOL, prompt, 8)


@pytest.mark.ray
def test_a_gateway_answers_as_serves_proxy_did(cluster):
    with http_for(cluster[0]) as http:
        assert http.get("/-/healthz").text == "success"
        assert http.get("/-/routes").json() == {"/": "octavo"}
        assert http.get("/health", headers={"X-Request-ID": "a"}).headers["x-request-id"] == "a"
        assert http.get("/none").headers["x-request-id"] != http.get("/").headers["x-request-id"]


@pytest.mark.ray
async def test_a_call_waits_while_its_gateway_is_replaced(cluster):
    _, server, processes = cluster
    [gateway] = [p for p in filter(is_alive, processes) if "Gateway" in p.cmdline()[0]]
    gateway.kill()
    await eventually(lambda: not is_alive(gateway), bool)
    async with client_for(cluster[0].base_url.port, openai.AsyncOpenAI) as client:
        reply = await client.completions.create(model=SMOL, prompt="a", max_tokens=2)
    assert reply.usage.completion_tokens == 2
    processes += psutil.Process(server.pid).children(recursive=True)


@pytest.mark.ray
def test_every_connection_is_on_loopback(cluster):
    peers = [
        c.raddr.ip
        for process in cluster[2]
        if is_alive(process)
        for c in process.net_connections()
        if c.raddr
    ]
    assert peers
    assert all(ip_address(peer.removeprefix("::ffff:")).is_loopback for peer in peers)


@pytest.mark.ray
async def test_ctrl_c_refuses_new_calls_and_loses_no_token(cluster):
    """The last test of this server."""
    client, server, processes = cluster
    port = client.base_url.port
    engines = [p for p in filter(is_alive, set(processes)) if ENGINE in p.cmdline()]
    streams = partial(run_streams, port, count=16, max_tokens=24)
    undisturbed = await streams()

    async def interrupt():
        kserve.async_stream_infer(SMOL, tensors([1], 24, streaming=True))
        over_grpc.append(await asyncio.to_thread(results.get))
        for engine in engines:  # so that the calls are sure to outlast these checks
            engine.suspend()
        ctrl_c(server)
        await eventually(lambda: health(port), lambda status: status == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            client.completions.create(model=SMOL, prompt="too late")
        with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*shutting down"):
            infer(kserve, [1])
        assert (kserve.is_server_live(), kserve.is_server_ready()) == (True, False)
        for engine in engines:
            engine.resume()

    over_grpc = []
    with triton.InferenceServerClient(f"127.0.0.1:{GRPC_PORT}") as kserve:
        with streaming(kserve) as results:
            assert await streams(interrupt) == undisturbed
        over_grpc += results.queue
    token_ids = [i for result in over_grpc for i in arrays(result)["output_ids"][0].tolist()]
    assert len(token_ids) == 24
    assert server.wait(60) == 0


@pytest.mark.ray
def test_the_printed_example_and_a_drain_that_is_cut_short(tiny, tmp_path, monkeypatch):
    """SIGTERM begins the drain, and Ctrl-C then leaves nothing behind."""
    shutil.copytree(tiny("t5"), tmp_path / "model")
    monkeypatch.setenv("HOME", str(tmp_path))
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("OCTAVO_API_KEY", "sesame")
    tls = "--ssl-certfile", pem, "--ssl-keyfile", pem
    flags = "--skip-tokenizer-init --max-model-len 1000000 --max-num-seqs 1".split()
    with (
        ExitStack() as outliving,
        serving("~/model", *flags, *tls, stop=ctrl_c) as (client, server, _),
    ):
        example = "".join(server.stdout.readline() for _ in range(3))
        for key, answer in {"sesame": '"token_ids":[', "other": "invalid_api_key"}.items():
            env = os.environ | {"OCTAVO_API_KEY": key, "CURL_CA_BUNDLE": str(tmp_path / "ca.pem")}
            assert answer in subprocess.check_output(example, shell=True, text=True, env=env)

        trusting = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        url, key = f"https://127.0.0.1:{client.base_url.port}", {"Authorization": "Bearer sesame"}
        https = outliving.enter_context(httpx.Client(base_url=url, headers=key, verify=trusting))
        endless = {"prompt": [1], "max_tokens": 999_000, "ignore_eos": True, "stream": True}
        response = outliving.enter_context(https.stream("POST", "/v1/completions", json=endless))
        assert response.status_code == 200
        server.terminate()
        asyncio.run(eventually(lambda: https.get("/health").status_code, lambda code: code == 503))
        with pytest.raises(subprocess.TimeoutExpired):
            server.wait(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./no/such/model"], "'./no/such/model' was not found"),
        (["--device", "cuda", "--replicas", "99"], "99 replica(s) need 99 GPU(s)"),
        (["--dtype", "bfloat32"], "float32, float16, bfloat16"),
        (["--ssl-certfile", "a", "--ssl-keyfile", "b"], "cannot use a, b for TLS"),
        (["--port", "{taken}"], "Address already in use"),
    ],
)
def test_a_bad_start_is_one_message_and_no_ray(arguments, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = [argument.format(taken=taken.getsockname()[1]) for argument in arguments]
        result = subprocess.run(
            [*SERVE, "--port", str(free_port()), *arguments], capture_output=True, text=True
        )
    *progress, last = result.stderr.splitlines()
    assert result.returncode == 1
    assert last.startswith("error: ")
    assert message in last
    assert all(line.startswith("Fetching") for line in progress)


@pytest.mark.parametrize(("flags", "warns"), [([], True), (["--api-key", "k"], False)])
def test_serving_beyond_loopback_without_a_key_gets_a_warning(flags, warns):
    command = [*SERVE, "./none", "--host", "0.0.0.0", "--ssl-certfile", "a", "--ssl-keyfile", "b"]
    result = subprocess.run(
        [*command, "--port", str(free_port()), *flags], capture_output=True, text=True
    )
    assert ("no API key" in result.stderr) == warns
