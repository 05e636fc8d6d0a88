"""`LLM`, `AsyncLLM`, HTTP, gRPC and a batch worker give one result, and each its own error."""

import asyncio
import json
import threading
from collections import Counter
from contextlib import nullcontext

import pytest
import tritonclient.grpc as triton

from octavo import LLM, AsyncLLM, EngineError, SamplingParams
from octavo.batch import worker as worker_module
from octavo.batch.config import StageConfig
from octavo.batch.worker import Worker
from octavo.bench.server import free_port
from octavo.engine.errors import EngineLostError
from octavo.engine.request import Delta
from tests.support.forking import forked_children
from tests.support.local_server import http_for, local_server
from tests.support.triton_client import infer
from tests.support.waiting import eventually

OPTIONS = {"device": "cpu", "dtype": "float32"}
PROMPT = list(range(10, 50))
SETTINGS = {"seed": 7, "temperature": 1.0, "max_tokens": 70, "min_tokens": 70, "logprobs": 0}
DEAD_END = {"structured_outputs": {"choice": ["x"]}, "bad_words": ["x"]}


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny("llama"), **OPTIONS)


@pytest.fixture(scope="module")
def async_llm(tiny):
    with forked_children(), AsyncLLM(tiny("llama"), **OPTIONS) as async_llm:
        yield async_llm


@pytest.fixture(scope="module")
def server(tiny):
    """An HTTP client and a gRPC client."""
    port = free_port()
    with (
        local_server(tiny("llama"), {"grpc_port": port}, **OPTIONS) as client,
        http_for(client) as http,
        triton.InferenceServerClient(f"127.0.0.1:{port}") as kserve,
    ):
        yield http, kserve


@pytest.fixture(scope="module")
def worker(tiny):
    config = StageConfig(model=tiny("llama"), engine=OPTIONS)
    with forked_children():
        worker = Worker(config, config.engine_config())
    yield worker
    worker._client.close()


async def last_output(async_llm, settings):
    outputs = [each async for each in async_llm.generate(PROMPT, SamplingParams(**settings))]
    return outputs[-1]


def run_row(worker, settings, tokens):
    return worker.run(json.dumps({"prompt_token_ids": PROMPT, "key": "0"} | settings), tokens)


async def test_all_give_the_same_tokens_logprobs_and_usage(llm, async_llm, server, worker):
    http, kserve = server
    [expected] = llm.generate(PROMPT, SamplingParams(**SETTINGS))[0].outputs
    logprobs = expected.logprobs.arrays.logprobs[:, 0].tolist()

    assert (await last_output(async_llm, SETTINGS)).outputs == [expected]

    body = {"prompt": PROMPT, "return_token_ids": True} | SETTINGS
    completion = http.post("/v1/completions", json=body).json()
    [choice] = completion["choices"]
    assert (choice["token_ids"], choice["text"]) == (expected.token_ids, expected.text)
    assert choice["logprobs"]["token_logprobs"] == logprobs

    [eos] = llm._engine.limits.eos_token_ids
    tensors = infer(
        kserve,
        PROMPT,
        70,
        min_length=70,
        end_id=eos,  # or `min_length` would have nothing to ban
        random_seed=7,
        temperature=1.0,
        runtime_top_p=1.0,
        return_log_probs=True,
        exclude_input_in_output=True,
    )
    assert tensors["output_ids"].tolist() == [expected.token_ids]
    assert tensors["output_log_probs"].tolist() == [logprobs]

    tokens = Counter()
    [sample] = (await run_row(worker, SETTINGS, tokens))["outputs"]
    assert (sample["token_ids"], sample["text"]) == (expected.token_ids, expected.text)
    assert sample["logprobs"] == logprobs

    usage = completion["usage"]
    assert tokens["prompt_tokens"] == usage["prompt_tokens"] == len(PROMPT)
    assert tokens["generated_tokens"] == usage["completion_tokens"] == 70


async def test_each_reports_a_failed_request_in_its_own_way(llm, async_llm, server, worker):
    http, _ = server
    failed, healthy = llm.generate([PROMPT] * 2, [SamplingParams(**DEAD_END), SamplingParams()])
    assert failed.error.startswith("structured_outputs cannot be followed")
    assert (failed.outputs[0].finish_reason, healthy.error) == ("error", None)

    with pytest.raises(EngineError) as raised:
        await last_output(async_llm, DEAD_END)
    assert str(raised.value) == failed.error

    refusal = {"message": failed.error, "param": "structured_outputs"}
    response = http.post("/v1/completions", json={"prompt": PROMPT} | DEAD_END)
    assert response.status_code == 400
    assert response.json()["error"].items() >= refusal.items()

    result = await run_row(worker, DEAD_END, Counter())
    assert result == {"outputs": [], "error": {"code": "invalid_request_error"} | refusal}


async def test_a_batch_row_resumes_from_the_tokens_that_were_delivered(worker, monkeypatch):
    settings = SETTINGS | {"n": 2, "prompt_logprobs": 1, "max_tokens": 200, "min_tokens": 200}
    undisturbed = await run_row(worker, settings, Counter())
    sent = []
    submit = worker_module.EngineClient.submit

    def dying_once(client, request):
        async def first_deltas_then_loss(stream):
            with stream:
                yield await anext(stream)
            client.close()
            raise EngineLostError("killed")

        sent.append(request)
        stream = submit(client, request)
        return nullcontext(first_deltas_then_loss(stream)) if len(sent) == 1 else stream

    monkeypatch.setattr(worker_module.EngineClient, "submit", dying_once)
    tokens = Counter()
    assert json.dumps(await run_row(worker, settings, tokens)) == json.dumps(undisturbed)
    assert len(sent[1].resumed[0]) > 0
    assert tokens["generated_tokens"] == 400


async def test_a_row_cancelled_during_a_restart_leaks_no_engine(llm, monkeypatch):
    class SlowClient:
        tokenizer = None
        failure = None
        limits = llm._engine.limits

        def __init__(self, *_):
            clients.append(self)
            assert len(clients) == 1 or may_start.wait(60)

        def close(self):
            pass

        def submit(self, request):
            async def stream():
                yield [Delta("", 0, [1], finish_reason="length")]

            return nullcontext(stream())

    clients = []
    may_start = threading.Event()
    monkeypatch.setattr(worker_module, "EngineClient", SlowClient)
    config = StageConfig(model="none", engine={"skip_tokenizer_init": True})
    worker = Worker(config, config.engine_config())
    clients[0].failure = "killed"

    cancelled = asyncio.create_task(run_row(worker, {}, Counter()))
    await eventually(lambda: len(clients), lambda count: count == 2)
    cancelled.cancel()
    await asyncio.wait([cancelled])
    may_start.set()
    assert (await run_row(worker, {}, Counter()))["error"] is None
    assert len(clients) == 2
