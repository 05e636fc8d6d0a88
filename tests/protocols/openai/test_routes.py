import json
import shutil
import urllib.error
import urllib.request

import openai
import pytest
import torch
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from octavo import LLM, Perplexity, SamplingParams
from tests.support.local_server import local_server
from tests.support.tiny_models import VOCAB_SIZE, edit_weights

MESSAGES = [{"role": "user", "content": "Hi"}]
POISON = 262  # its embedding is NaN


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("served") / "model")

    def poison(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        weights["lm_head.weight"][POISON] = 0
        weights["model.embed_tokens.weight"][POISON] = torch.nan

    edit_weights(folder, poison)
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with local_server(folder, max_num_batched_tokens=16) as client:
        yield client


def post(client, route, body, content_type="application/json"):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(
        f"{client.base_url}{route}", data, {"Content-Type": content_type}
    )
    try:
        with urllib.request.urlopen(request) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def test_completions_give_llms_numbers(client, folder):
    prompts, options = ["Hello", "é"], {"n": 2, "seed": 5, "max_tokens": 7, "logprobs": 2}
    reply = client.completions.create(
        model="m", prompt=prompts, **options, extra_body={"return_token_ids": True}
    )
    outputs = LLM(folder).generate(prompts, SamplingParams(**options))
    samples = [sample for output in outputs for sample in output.outputs]

    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    for choice, sample in zip(reply.choices, samples, strict=True):
        assert (choice.text, choice.token_ids, choice.finish_reason) == (
            sample.text,
            sample.token_ids,
            sample.finish_reason,
        )
        assert choice.logprobs.top_logprobs == [
            {e.decoded_token: e for e in p.values()} for p in sample.logprobs
        ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        9,
        sum(len(s.token_ids) for s in samples),
    )


@pytest.mark.parametrize("echo", [False, True])
def test_a_joined_stream_is_the_whole_reply(client, echo):
    options = {
        "model": "m",
        "prompt": ["café 🙂 is " * 3, "b"],
        "n": 2,
        "seed": 1,
        "max_tokens": 40,
        "logprobs": 1,
        "echo": echo,
        "stop": ["e", "xy"],
    }
    whole = client.completions.create(**options)
    *chunks, last = client.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )

    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [
            choice.finish_reason
        ]
        for field, values in choice.logprobs.model_dump().items():
            assert [value for part in parts for value in getattr(part.logprobs, field)] == values


def test_chat_gives_llms_numbers_streamed_or_not(client, folder):
    options = {
        "model": "m",
        "messages": MESSAGES,
        "seed": 2,
        "max_completion_tokens": 9,
        "logprobs": True,
        "top_logprobs": 3,
    }
    reply = ChatCompletion.model_validate(client.chat.completions.create(**options).to_dict())
    chunks = [
        ChatCompletionChunk.model_validate(c.to_dict())
        for c in client.chat.completions.create(**options, stream=True)
    ]
    [output] = LLM(folder).chat(MESSAGES, SamplingParams(seed=2, max_tokens=9, logprobs=3))

    choice, sample = reply.choices[0], output.outputs[0]
    assert reply.usage.prompt_tokens == len(output.prompt_token_ids)
    assert (
        choice.message.content == sample.text == "".join(c.choices[0].delta.content for c in chunks)
    )
    assert choice.logprobs.content == [
        entry for c in chunks for entry in c.choices[0].logprobs.content
    ]
    assert chunks[0].choices[0].delta.role == "assistant"
    for entry, token_id, position in zip(
        choice.logprobs.content, sample.token_ids, sample.logprobs, strict=True
    ):
        assert (entry.logprob, bytes(entry.bytes)) == (position[token_id], position[token_id].bytes)
        assert [top.logprob for top in entry.top_logprobs] == sorted(
            position.values(), reverse=True
        )[:3]


def test_perplexity_gives_llms_numbers(client, folder):
    texts = ["Hello", "long " * 70]
    status, reply = post(client, "perplexity", {"model": "m", "prompt": texts, "stride": 100})
    expected = LLM(folder).perplexity(texts, stride=100)
    assert status == 200
    assert reply["data"] == [{"index": i, **result.to_json()} for i, result in enumerate(expected)]
    assert reply.items() >= Perplexity.of_corpus(expected).to_json().items()


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "prompt"),
        ({"prompt": ["a", ""]}, "prompt"),
        ({"prompt": [1.5]}, "prompt"),
        ({"prompt": "a", "stride": 0}, "stride"),
        ({"prompt": "a", "strid": 1}, "strid"),
        ({"prompt": "a", "source": "b"}, "source"),
        ({"prompt": "a" * 3000, "stride": 1}, "prompt"),
    ],
)
def test_perplexity_refusals_name_the_field(client, body, param):
    status, content = post(client, "perplexity", body)
    assert (status, content["error"]["param"]) == (400, param)


def test_special_tokens_can_be_left_out(client):
    bodies = [{"prompt": "ab", "add_special_tokens": add} for add in (None, True, False)]
    usages = [post(client, "completions", body | {"temperature": 0})[1]["usage"] for body in bodies]
    assert [usage["prompt_tokens"] for usage in usages] == [3, 3, 2]


def test_token_ids_without_text(client):
    extra = {"detokenize": False, "prompt_logprobs": 0}
    [choice] = client.completions.create(
        model="m", prompt=[1, 2], max_tokens=2, logprobs=0, seed=0, extra_body=extra
    ).choices
    assert (choice.text, choice.logprobs.tokens) == (
        "",
        [f"token_id:{i}" for i in choice.token_ids],
    )
    assert [position and list(position) for position in choice.prompt_logprobs] == [None, ["2"]]


@pytest.mark.parametrize(
    ("route", "body", "status", "param"),
    [
        ("completions", {"prompt": ""}, 400, "prompt"),
        ("completions", {"prompt": []}, 400, "prompt"),
        ("completions", {"prompt": ["fine", ""]}, 400, "prompt"),
        ("completions", {"prompt": [VOCAB_SIZE]}, 400, "prompt"),
        ("completions", {"prompt": [[1], [-1]]}, 400, "prompt"),
        ("completions", {"prompt": [1, "a"]}, 400, "prompt"),
        ("completions", {"prompt": "\ud800"}, 400, "prompt"),
        ("completions", {}, 400, "prompt"),
        ("completions", {"prompt": "a", "logit_bias": {"-1": 1}}, 400, "logit_bias"),
        ("completions", {"prompt": "a", "logit_bias": {"a": 1}}, 400, "logit_bias"),
        ("completions", {"prompt": "a", "stop_token_ids": [10**30]}, 400, "stop_token_ids"),
        ("completions", {"prompt": "a", "draft_token_ids": [-1]}, 400, "draft_token_ids"),
        ("completions", {"prompt": "a", "temperature": float("nan")}, 400, "temperature"),
        ("completions", {"prompt": "a", "max_tokens": 255}, 400, "max_tokens"),
        ("completions", {"prompt": "a", "logprobs": 21, "echo": True}, 400, "logprobs"),
        ("completions", {"prompt": "a", "best_of": 3}, 400, "best_of"),
        ("completions", {"prompt": "a", "temprature": 0}, 400, "temprature"),
        ("completions", {"prompt": "a", "model": "other"}, 404, "model"),
        ("completions", {"prompt": "a", "max_completion_tokens": 3}, 400, "max_completion_tokens"),
        ("completions", {"prompt": "a", "lora_request": {"id": 1}}, 400, "lora_request"),
        ("chat/completions", {"messages": MESSAGES, "echo": True}, 400, "echo"),
        ("chat/completions", {"messages": MESSAGES, "min_tokens": 250}, 400, "min_tokens"),
        ("chat/completions", {"messages": [{"role": "user", "contnet": "a"}]}, 400, "messages"),
        ("chat/completions", {"messages": []}, 400, "messages"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "messages",
        ),
        ("chat/completions", {"messages": MESSAGES, "tools": [{"type": "function"}]}, 400, "tools"),
        ("chat/completions", {"messages": MESSAGES, "top_logprobs": 2}, 400, "top_logprobs"),
        (
            "chat/completions",
            {"messages": MESSAGES, "logprobs": True, "top_logprobs": 21},
            400,
            "top_logprobs",
        ),
        (
            "chat/completions",
            {"messages": MESSAGES, "max_completion_tokens": 999},
            400,
            "max_completion_tokens",
        ),
        ("chat/completions", {"messages": MESSAGES, "tool_choice": "required"}, 400, "tool_choice"),
        ("completions", {"prompt": ["a"] * 17, "n": 1024}, 400, "n"),
        ("completions", {"prompt": "a" * 2**21}, 400, "prompt"),
        ("completions", {"prompt": "a", "prediction": {"content": "a" * 2**21}}, 400, "prediction"),
        ("moderations", {}, 404, None),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_refusals_name_the_field(client, route, body, status, param, stream):
    actual, content = post(client, route, body | {"stream": stream})
    assert (actual, content["error"]["param"]) == (status, param)


def test_a_body_that_is_not_json_is_explained(client):
    assert "not valid JSON" in post(client, "completions", b'{"prompt": ')[1]["error"]["message"]
    assert (
        "Content-Type"
        in post(client, "completions", {"prompt": "a"}, "text/plain")[1]["error"]["message"]
    )


def test_neutral_and_foreign_fields_pass(client):
    body = {
        "prompt": "a",
        "temperature": 0,
        "best_of": 1,
        "suffix": None,
        "stop": None,
        "user": "u",
        "until": ["x"],
    }
    assert post(client, "completions", body)[0] == 200


def test_a_failure_is_a_status_before_the_first_token_and_an_event_after(client):
    with pytest.raises(openai.InternalServerError, match="not finite"):
        client.completions.create(model="m", prompt=[POISON], stream=True)
    prompts = [[1], [*range(200), POISON]]  # the second needs many steps to reach its poison
    stream = client.completions.create(model="m", prompt=prompts, temperature=0, stream=True)
    assert next(stream).choices[0].index == 0
    with pytest.raises(openai.APIError, match="not finite"):
        list(stream)


def test_models(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("m", 256)]
