"""Structured output, tools, templates and the token routes, on a server with a key and limits."""

import json

import httpx2 as httpx
import msgpack
import numpy as np
import openai
import pytest
import tritonclient.grpc as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from tritonclient.utils import InferenceServerException
from typer.testing import CliRunner

from octavo import LLM, SamplingParams
from octavo.bench.workloads import WORKLOADS, Job, Workload
from octavo.cli.main import app
from octavo.protocols.openai.schemas import CompletionBody
from tests.support import application
from tests.support.fuzzing import assert_no_server_error, statuses_of_examples
from tests.support.local_server import client_for
from tests.support.tiny_models import random_prompts
from tests.support.triton_client import arrays, tensors

[PROMPT] = random_prompts(20)
HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture(scope="module")
def llm(guarded):
    return LLM(guarded.folder, device="cpu")


async def test_the_official_client(guarded):
    application.check_sync(guarded, "m")
    async with client_for(guarded.base_url.port, openai.AsyncOpenAI, guarded.api_key) as client:
        await application.check_async(client, "m")


def test_every_way_in_gives_the_same_numbers(guarded, http, llm):
    chosen = {"seed": 3, "temperature": 0.5, "top_k": 30, "max_tokens": 9, "logprobs": 0}
    [sample] = llm.generate(PROMPT, SamplingParams(**chosen, ignore_eos=True))[0].outputs
    expected = sample.token_ids, sample.logprobs.arrays.logprobs[:, 0].tolist()

    body = {"prompt": PROMPT, "ignore_eos": True, "return_token_ids": True, **chosen}
    [choice] = http.post("/v1/completions", json=body).json()["choices"]
    assert (choice["token_ids"], choice["logprobs"]["token_logprobs"]) == expected
    [output] = http.post("/generate", json=body).json()["outputs"]
    assert (output["token_ids"], output["logprobs"]) == expected
    inputs = tensors(PROMPT, 9, seed=3, temperature=0.5, runtime_top_k=30, return_log_probs=True)
    with triton.InferenceServerClient(f"127.0.0.1:{guarded.grpc_port}") as client:
        result = arrays(
            client.infer("m", inputs, headers={"authorization": http.headers["authorization"]})
        )
    assert (
        result["output_ids"][0, 20:].tolist(),
        result["output_log_probs"][0].tolist(),
    ) == expected


def test_the_checkpoint_supplies_defaults(guarded, llm):
    def sampled(**settings):
        return guarded.completions.create(model="m", prompt="a", seed=0, **settings).choices[0].text

    [expected] = llm.generate("a", SamplingParams(seed=0, top_k=40, temperature=0.8))
    assert sampled() == expected.outputs[0].text != sampled(temperature=3)
    assert llm.get_default_sampling_params().top_k == 40


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.fixed_dictionaries(
        {"seed": st.integers(0, 99), "max_tokens": st.integers(1, 30), "n": st.integers(1, 3)},
        optional={
            "stop": st.lists(st.text("aet \ufffd", min_size=1, max_size=2), max_size=3),
            "echo": st.booleans(),
            "logprobs": st.integers(0, 2),
            "include_stop_str_in_output": st.booleans(),
            "guided_regex": st.just("[é🙂 a]{1,9}"),
        },
    ),
    st.lists(st.text("a é🙂", min_size=1, max_size=9), min_size=1, max_size=2),
)
def test_a_joined_stream_is_the_whole_reply(http, body, prompts):
    body = body | {"prompt": prompts}
    *events, done = http.post("/v1/completions", json=body | {"stream": True}).text.split("\n\n")[
        :-1
    ]
    parts = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert done == "data: [DONE]"
    for choice in http.post("/v1/completions", json=body).json()["choices"]:
        own = [part for part in parts if part["index"] == choice["index"]]
        assert ("".join(part["text"] for part in own), own[-1]["finish_reason"]) == (
            choice["text"],
            choice["finish_reason"],
        )
        for name, values in (choice["logprobs"] or {}).items():
            assert [value for part in own for value in part["logprobs"][name]] == values


@pytest.mark.parametrize("stream", [False, True])
def test_generate_in_msgpack(http, llm, stream):
    wanted = {
        "n": 2,
        "seed": 0,
        "logprobs": 2,
        "prompt_logprobs": 0,
        "return_logits": True,
        "return_prompt_logits": True,
    }
    [expected] = llm.generate(PROMPT, SamplingParams(**wanted, logit_bias={3: 1}))
    body = msgpack.packb(
        {"prompt_token_ids": PROMPT, "stream": stream, "logit_bias": {3: 1}, **wanted}
    )
    unpacker = msgpack.Unpacker()
    unpacker.feed(
        http.post(
            "/generate", content=body, headers={"content-type": "application/msgpack"}
        ).content
    )
    chunks = list(unpacker)

    def array(packed):
        return np.frombuffer(packed["data"], packed["dtype"]).reshape(packed["shape"])

    np.testing.assert_array_equal(array(chunks[0]["prompt_logits"]), expected.prompt_logits)
    assert chunks[0]["prompt_logprobs"] == [None, *expected.prompt_logprobs.arrays.logprobs[1:, 0]]
    for sample in expected.outputs:
        own = [o for chunk in chunks for o in chunk["outputs"] if o["index"] == sample.index]
        np.testing.assert_array_equal(np.vstack([array(o["logits"]) for o in own]), sample.logits)
        assert [ids for o in own for ids in o["top_token_ids"]] == sample.logprobs.arrays.token_ids[
            :, 1:
        ].tolist()
    as_json = http.post("/generate", json={"prompt_token_ids": PROMPT, **wanted}).json()
    assert as_json["prompt_logits"] == expected.prompt_logits.tolist()


def prompt_of(http, **body):
    token_ids = http.post("/tokenize", json=body).json()["tokens"]
    return http.post("/detokenize", json={"tokens": token_ids}).json()["prompt"]


def test_tokens_and_templates(http):
    assert prompt_of(http, prompt="é🙂") == "<s>é🙂"
    assert (
        prompt_of(http, messages=[{"role": "developer", "content": "x"}])
        == "<s>system: x\nassistant:"
    )
    template = "{{ bos_token }}{{ mood }} {{ tools[0].function.name }} {{ messages[0].content }}"
    given = {"chat_template": template, "chat_template_kwargs": {"mood": "calm"}}
    assert prompt_of(http, messages=HI, tools=TOOLS, **given) == "<s>calm f Hi"

    call = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": '{"a":1}'}}],
    }
    text = prompt_of(http, messages=[*HI, call, {"role": "tool", "content": "2"}], tools=TOOLS)
    assert json.dumps(TOOLS[0]) in text  # although this model's template knows no tools
    assert '{"name": "f", "arguments": {"a": 1}}\n</tool_call>\nuser: <tool_response>\n2' in text


@pytest.mark.slow
@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ messages[0].content * 10**10 }}",
        "{% include 'config.json' %}",
        "{% if",
    ],
)
def test_a_bad_template_is_refused_and_the_next_works(http, template):
    response = http.post("/tokenize", json={"messages": HI, "chat_template": template})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "chat_template")
    assert prompt_of(http, messages=HI, chat_template="ok") == "ok"


def test_tool_histories_suit_strict_templates(http):
    call = {"id": "call_0123456789", "function": {"name": "f", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "2"}
    body = {
        "messages": [*HI, {"role": "assistant", "tool_calls": [call] * 2}, result, result, *HI],
        "tools": TOOLS,
    }
    roles = "{% for m in messages %}{{ m.role }} {% endfor %}"
    assert prompt_of(http, **body, chat_template=roles) == "user assistant user "
    ids = (
        "{# length 9 #}{% set call, result = messages[1].tool_calls[0], messages[2] %}"
        "{{ tools[0].function.name }} {{ call.function.name }} {{ call.id }}"
        " {{ result.content }} {{ result.tool_call_id }}"
    )
    assert prompt_of(http, **body, chat_template=ids) == "f f 123456789 2 123456789"
    call["function"]["arguments"] = "[" * 900 + "]" * 900
    assert "nested" in http.post("/tokenize", json=body).json()["error"]["message"]


def test_a_million_bad_elements_make_a_few_errors():
    many = {"prompt": [1.5] * 10**6, "logit_bias": dict.fromkeys(map(str, range(999)), "x")}
    with pytest.raises(ValidationError) as refusal:
        CompletionBody.model_validate(many)
    assert refusal.value.error_count() < 10


def test_auto_finds_a_call_or_gives_the_format(guarded):
    schema = {
        "type": "json_schema",
        "json_schema": {"name": "s", "schema": {"const": {"name": "f"}}},
    }
    reply = guarded.chat.completions.create(
        model="m",
        messages=HI,
        tools=TOOLS,
        response_format=schema,
        n=40,
        seed=0,
        temperature=5,
        parallel_tool_calls=False,
        extra_body={"chat_template": "a"},
    )
    found = {
        (c.message.content, c.finish_reason, len(c.message.tool_calls or ())) for c in reply.choices
    }
    assert found == {(None, "tool_calls", 1), ('{"name": "f"}', "stop", 0)}


def test_the_key(guarded, http):
    for header in ("Bearer", "Bearer sesam", "Basic sesame"):
        for route in ("/v1/completions", "/generate", "/tokenize"):
            response = http.post(route, json={"prompt": "a"}, headers={"Authorization": header})
            assert (response.status_code, response.json()["error"]["code"]) == (
                401,
                "invalid_api_key",
            )
    assert httpx.get(f"{http.base_url}health").status_code == 200
    with triton.InferenceServerClient(f"127.0.0.1:{guarded.grpc_port}") as client:
        assert client.is_server_ready()
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            client.infer("m", tensors(PROMPT), headers={"authorization": "Bearer no"})


def test_limits(guarded, http):
    body, headers = (
        json.dumps({"prompt": "a" * 100_000}).encode(),
        {"content-type": "application/json"},
    )
    for content in (body, iter([body])):
        assert http.post("/v1/completions", content=content, headers=headers).status_code == 413
    for stream in (False, True):
        with pytest.raises(openai.APIError, match="max_output_bytes"):
            list(
                guarded.completions.create(
                    model="m", prompt="a", n=50, max_tokens=250, logprobs=9, stream=stream
                )
            )


def test_the_examples_in_docs_work(http):
    statuses = statuses_of_examples(
        http, "completions|generate|perplexity|tokenize|responses|messages"
    )
    assert (list(statuses.values()), http.get("/docs").status_code) == ([200] * 9, 200)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--concurrency", "2"], ["--rate", "100", "--chat"]])
def test_bench(guarded, tmp_path, monkeypatch, flags):
    monkeypatch.setitem(WORKLOADS, "mixed", Workload("", lambda rng: [Job(PROMPT, 5), Job([1], 2)]))
    command = ["bench", "--url", str(guarded.base_url), "--requests", "3", "--json", *flags]
    result = CliRunner().invoke(
        app, [*command, "--api-key", guarded.api_key, "--plot", str(tmp_path / "a.svg")]
    )
    summary = json.loads(result.stdout)
    assert (summary["requests"], summary["output_tokens"], summary["errors"]) == (3, 12, {})
    assert (
        0
        < summary["latency_ms"]["first_token"]["p50"]
        <= summary["latency_ms"]["whole_request"]["p99"]
    )
    assert "<svg" in (tmp_path / "a.svg").read_text()
    assert "401" in str(CliRunner().invoke(app, command).exception)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(http, tmp_path):
    assert_no_server_error(http, tmp_path, "^/(?!v1/embeddings|classify|pooling|.*score|.*rerank)")


def test_a_request_cannot_name_a_template_file(http, tmp_path):
    for name in ("secret", "secret.jinja"):
        (tmp_path / name).write_text("{{ 'the secret' }}")
    path = str(tmp_path / "secret")
    assert prompt_of(http, messages=HI, chat_template=path) == path
    response = http.post("/tokenize", json={"messages": HI, "chat_template": f"{path}.jinja"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "chat_template")
