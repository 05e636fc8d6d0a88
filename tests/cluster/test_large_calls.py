"""A call's work and memory are bounded, and in proportion to its reply, on HTTP and gRPC.

These count work and bytes. scripts/measure_stalls.py times the same calls on a real server.
"""

import asyncio
import json
import shutil
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import grpc
import msgpack
import numpy as np
import openai
import pytest
import tritonclient.grpc as triton
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from octavo import LLM, SamplingParams
from octavo.bench.server import free_port
from octavo.protocols.http.formats import JSON, MSGPACK
from octavo.protocols.kserve.messages import InferRequest
from octavo.replicas.process import wire
from octavo.text.tokenizer import Tokenizer
from tests.support.local_server import http_for, local_server
from tests.support.tiny_models import VOCAB_SIZE, edit_config, random_prompts
from tests.support.triton_client import infer, streaming, tensors
from tests.support.waiting import eventually, is_idle

CONTEXT = 2**16
CAPACITY = 64


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("long") / "model")
    edit_config(folder, max_position_embeddings=CONTEXT)
    return folder


@pytest.fixture(scope="module")
def client(folder):
    settings = {"grpc_port": free_port(), "max_queued_requests": 0}
    with local_server(folder, settings, max_num_seqs=CAPACITY, num_kv_blocks=2**13) as client:
        client.grpc_address = f"127.0.0.1:{settings['grpc_port']}"
        yield client


@pytest.fixture(scope="module")
def http(client):
    with http_for(client) as http:
        yield http


@pytest.fixture(scope="module")
def kserve(client):
    with triton.InferenceServerClient(client.grpc_address) as kserve:
        yield kserve


@contextmanager
def allocating_at_most(num_bytes):
    """In this process, which holds both the client and the gateway."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] <= num_bytes
    finally:
        tracemalloc.stop()


def spy(monkeypatch, method):
    """The first argument of each call of one of the tokenizer's methods."""

    def noting(self, given, *arguments, **options):
        calls.append(given)
        return original(self, given, *arguments, **options)

    calls = []
    original = getattr(Tokenizer, method)
    monkeypatch.setattr(Tokenizer, method, noting)
    return calls


@pytest.mark.parametrize(
    ("field", "item", "count", "problem"),
    [
        ("metadata", b"[]", 2**21, "more than 524,288 strings, lists and objects"),
        ("metadata", b'"a"', 2**21, "more than 524,288 strings, lists and objects"),
        ("prompt", b"1", 2**22, "more than 4,194,304 values"),
        ("prompt", b"1", 2**21 + 1, "prompt has more than 2,097,152 values in one list"),
        ("metadata", b"1", 2**20, "metadata has more than 131,072 keys and values"),
    ],
)
def test_a_body_with_too_many_values_is_refused_in_little_memory(http, field, item, count, problem):
    body = b'{"prompt": "a", "%s": [%s]}' % (field.encode(), b",".join([item] * count))
    with allocating_at_most(4 * len(body)):
        response = http.post(
            "/v1/completions", content=body, headers={"Content-Type": JSON.media_type}
        )
    assert response.status_code == 400
    assert problem in response.json()["error"]["message"]


def test_utf16_is_read_and_has_the_same_limits(http):
    def post(prompt):
        body = json.dumps({"user": '"', "prompt": prompt, "max_tokens": 1}).encode("utf-16")
        return http.post("/v1/completions", content=body, headers={"Content-Type": JSON.media_type})

    assert post("a").status_code == 200
    assert "524,288 strings, lists and objects" in post([[]] * 2**20).json()["error"]["message"]


def test_the_arguments_of_all_earlier_tool_calls_count_together(client):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": str([0] * 2**16)}}
    messages = [{"role": "assistant", "tool_calls": [call]}] * 3
    with pytest.raises(openai.BadRequestError, match="131,072 commas and brackets"):
        client.chat.completions.create(model="m", messages=messages)


@pytest.mark.slow
def test_msgpack_has_the_same_limits(http):
    body = msgpack.packb({"prompt": "a", "metadata": [[]] * 2**21})
    with allocating_at_most(4 * len(body)):
        response = http.post(
            "/generate", content=body, headers={"Content-Type": MSGPACK.media_type}
        )
    assert response.status_code == 400
    assert "524,288 strings, lists and objects" in response.json()["error"]["message"]


def test_brackets_and_commas_in_a_text_are_not_values(http):
    text = '[{,\\"\\\\' * 2**19
    body = {"prompt": text, "truncate_prompt_tokens": 5, "max_tokens": 0, "echo": True}
    assert http.post("/v1/completions", json=body).json()["choices"][0]["text"] == text[-5:]


def test_an_echoed_prompt_is_decoded_once(client, monkeypatch):
    [prompt] = random_prompts(500)
    decoded = spy(monkeypatch, "decode")
    reply = client.completions.create(model="m", prompt=prompt, echo=True, n=32, max_tokens=1)
    assert len({choice.text[:100] for choice in reply.choices}) == 1
    assert sum(len(token_ids) >= len(prompt) for token_ids in decoded) == 1


def test_bad_words_are_tokenized_once_per_call(client, monkeypatch):
    encoded = spy(monkeypatch, "encode")
    banned = {"bad_words": ["banned"]}
    client.completions.create(model="m", prompt=["a"] * 20, max_tokens=1, extra_body=banned)
    assert encoded.count("banned") == 1


def test_a_text_that_cannot_fit_is_refused_by_its_start(client, monkeypatch):
    encoded = spy(monkeypatch, "encode")
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        client.completions.create(model="m", prompt="a" * 2**21)
    assert sum(map(len, encoded)) < 2**20


def test_a_text_of_too_many_windows_is_refused_by_its_start(http, monkeypatch):
    encoded = spy(monkeypatch, "encode")
    response = http.post("/v1/perplexity", json={"prompt": "a" * 2**22, "window": 16})
    assert "prompt needs more than 2048 windows" in response.json()["error"]["message"]
    assert sum(map(len, encoded)) < 2**20


@pytest.mark.slow
@pytest.mark.parametrize("special", [True, False])
def test_a_very_long_text_gets_transformers_ids(folder, http, special):
    text = "Two words</s> é\n" * 2**16
    reply = http.post("/tokenize", json={"prompt": text, "add_special_tokens": special}).json()
    expected = AutoTokenizer.from_pretrained(folder).encode(text, add_special_tokens=special)
    assert reply["tokens"] == expected


def test_a_prompt_that_cannot_fit_is_refused_before_the_others_are_tokenized(client, monkeypatch):
    encoded = spy(monkeypatch, "encode")
    with pytest.raises(openai.BadRequestError, match="entry 50 of the batch"):
        client.completions.create(model="m", prompt=["a"] * 50 + ["a" * CONTEXT])
    assert len(encoded) == 2


def test_prompts_count_toward_the_size_of_a_call(client, monkeypatch):
    monkeypatch.setattr("octavo.calls.sizes.MAX_CALL_BYTES", 10_000)
    with pytest.raises(openai.BadRequestError, match="prompt makes the call's 4 requests take"):
        client.completions.create(model="m", prompt=["a" * 100] * 4)


def test_rendering_one_calls_prompt_logprobs_holds_up_no_other(client, monkeypatch):
    def blocking(position):
        rendering.set()
        assert answered.wait(60)

    rendering = threading.Event()
    answered = threading.Event()
    monkeypatch.setattr("octavo.protocols.openai.choices.position_as_json", blocking)
    complete = partial(client.completions.create, model="m", max_tokens=1)
    with ThreadPoolExecutor() as threads:
        large = threads.submit(complete, prompt=[1] * 1000, extra_body={"prompt_logprobs": 5})
        assert rendering.wait(60)
        complete(prompt="a")
        answered.set()
    assert len(large.result().choices[0].prompt_logprobs) == 1000


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"prompt": [1] * 60_000, "n": 1024, "echo": True, "logprobs": 1}, "echo"),
        ({"prompt": [1] * 60_000, "n": 1024, "prompt_logprobs": 0}, "prompt_logprobs"),
        ({"prompt": ["a"] * 2048, "draft_token_ids": [1] * 60_000}, "draft_token_ids"),
    ],
)
def test_a_call_that_multiplies_its_size_is_refused_before_it_runs(client, http, body, param):
    before = client.engine.stats.num_steps
    response = http.post("/v1/completions", json=body | {"max_tokens": 1})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert client.engine.stats.num_steps == before


@pytest.mark.parametrize("protocol", ["msgpack", "grpc"])
def test_prompt_logits_arrive_whole_and_are_copied_few_times(folder, http, kserve, protocol):
    [prompt] = random_prompts(4000)
    params = SamplingParams(max_tokens=1, return_prompt_logits=True)
    expected = (
        LLM(folder, device="cpu", num_kv_blocks=256).generate(prompt, params)[0].prompt_logits
    )
    body = {"prompt_token_ids": prompt, "max_tokens": 1, "return_prompt_logits": True}
    # The gateway and the client each hold an array and a message. A fifth copy would not fit.
    with allocating_at_most(4.5 * expected.nbytes):
        if protocol == "grpc":
            logits = infer(kserve, prompt, 1, return_context_logits=True)["context_logits"]
        else:
            content = http.post(
                "/generate", json=body, headers={"Accept": MSGPACK.media_type}
            ).content
            logits = np.frombuffer(msgpack.unpackb(content)["prompt_logits"]["data"], np.float32)
    np.testing.assert_allclose(logits.reshape(-1, VOCAB_SIZE), expected, atol=1e-4)


def test_large_arrays_cross_between_processes_in_pieces():
    message = [np.arange(10**6).reshape(1000, 1000).T, "text", np.ones(3), np.ones(2**17)]
    pieces = list(wire.split(message))
    joiner = wire.Joiner()
    *incomplete, joined = map(joiner.feed, pieces)
    assert max(map(len, pieces)) <= 2**20
    assert incomplete == [None] * len(incomplete)
    np.testing.assert_equal(joined, message)


PLAIN_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 2**40) | st.floats(-9, 9) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


@pytest.mark.slow
@given(PLAIN_VALUES)
def test_a_reply_in_pieces_is_the_same_reply(value):
    content = {"value": value, "long": list(range(600))}
    assert json.loads(b"".join(JSON.pieces(content))) == content
    assert msgpack.unpackb(b"".join(MSGPACK.pieces(content))) == content


@given(st.lists(st.binary(max_size=300), max_size=4), st.text(max_size=200))
def test_a_message_reads_as_protobuf_reads_it(contents, name):
    rest = service_pb2.ModelInferRequest(id=name, inputs=[{"name": name, "shape": [1, 2**40]}])
    whole = service_pb2.ModelInferRequest(raw_input_contents=contents)
    whole.MergeFrom(rest)
    request = InferRequest(whole.SerializeToString())
    assert (request.message, request.raw_input_contents) == (rest, contents)


@pytest.mark.parametrize("name", ["num_return_sequences", "beam_width"])
def test_grpc_takes_no_more_sequences_than_http(kserve, name):
    inputs = tensors(np.ones((2048, 1), np.int32), 1, input_lengths=1, **{name: 1024})
    with streaming(kserve, cancel=True) as results:
        kserve.async_stream_infer("m", inputs)
        assert f"INVALID_ARGUMENT: {name} asks for 2097152 sequences" in str(
            results.get(timeout=60)
        )


def test_a_grpc_message_with_too_many_fields_is_refused(client):
    with grpc.insecure_channel(client.grpc_address) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        with pytest.raises(grpc.RpcError, match="more than 1024 fields"):
            stub.ModelInfer(service_pb2.ModelInferRequest(inputs=[{}] * 2000))
        with pytest.raises(grpc.RpcError, match="at most 65,536 bytes"):
            stub.ModelReady(service_pb2.ModelReadyRequest(name="m" * 2**17))


def test_a_full_queue_refuses_early_and_only_what_needs_an_engine(
    client, http, kserve, monkeypatch
):
    endless = {"max_tokens": CONTEXT - 9, "stream": True, "extra_body": {"ignore_eos": True}}
    with ExitStack() as stack:
        stack.callback(lambda: asyncio.run(eventually(lambda: client.engine.stats, is_idle)))
        for _ in range(CAPACITY):  # as one call, they would leave room for other callers
            stack.enter_context(client.completions.create(model="m", prompt="a", **endless))
        encoded = spy(monkeypatch, "encode")
        with pytest.raises(openai.RateLimitError) as refusal:
            client.completions.create(model="m", prompt="refused")
        assert 1 <= int(refusal.value.response.headers["retry-after"]) <= 60
        assert encoded == []
        with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
            infer(kserve, [1])
        token_ids = http.post("/tokenize", json={"prompt": "ab"}).json()["tokens"]
        assert http.post("/detokenize", json={"tokens": token_ids}).json() == {"prompt": "<s>ab"}
