"""The gRPC service through tritonclient, and the same features over HTTP, on a real engine."""

import queue

import grpc
import numpy as np
import openai
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from octavo import LLM, SamplingParams
from octavo.bench.server import free_port
from tests.support import oracle, peft_oracle
from tests.support.local_server import local_server
from tests.support.tiny_models import VOCAB_SIZE, random_prompts
from tests.support.triton_client import arrays, infer, stop_tensors, stream, streaming, tensors
from tests.support.waiting import eventually, is_idle

[PROMPT] = random_prompts(35)
NEW = {"exclude_input_in_output": True}
ENDLESS = 50_000


def serving(model, settings, **options):
    port = free_port()
    with (
        local_server(model, settings | {"grpc_port": port}, **options) as http,
        triton.InferenceServerClient(f"127.0.0.1:{port}") as client,
    ):
        client.http, client.port = http, port
        yield client


@pytest.fixture(scope="module")
def client(tiny):
    [first, _] = peft_oracle.lora_requests(tiny("llama"))
    settings = {"lora_modules": {"first": str(first.lora_path)}, "enable_lora_routes": True}
    yield from serving(tiny("llama"), settings | {"grpc_compression": "gzip"})


@pytest.fixture(scope="module")
def t5(tiny):
    yield from serving(tiny("t5"), {}, max_model_len=ENDLESS + 1, num_kv_blocks=ENDLESS // 4)


@pytest.fixture(scope="module")
def sample(tiny):
    """`LLM`'s first sample for the prompt."""
    llm = LLM(tiny("llama"), device="cpu")
    defaults = {"max_tokens": 8, "ignore_eos": True, "logprobs": 0, "temperature": 0}
    return lambda **given: llm.generate(PROMPT, SamplingParams(**defaults | given))[0].outputs[0]


def test_the_server_describes_itself(client):
    assert (client.is_server_live(), client.is_server_ready()) == (True, True)
    assert list(map(client.is_model_ready, ["m", "tensorrt_llm", "first", "no"])) == [1, 1, 1, 0]
    assert client.get_server_metadata().name == "octavo"
    assert "output_ids" in [each.name for each in client.get_model_metadata("m").outputs]
    required = [
        each.name for each in client.get_model_config("m").config.input if not each.optional
    ]
    assert required == ["input_ids", "input_lengths", "request_output_len"]
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*served here: 'm'"):
        infer(client, PROMPT, model="no")


def test_every_output(client, tiny):
    switches = "log_probs context_logits generation_logits kv_cache_reuse_stats".split()
    infer(client, PROMPT)
    result = infer(client, PROMPT, **{f"return_{name}": True for name in switches})
    token_ids = PROMPT + oracle.greedy(tiny("llama"), PROMPT, 8)
    logits = oracle.logits(tiny("llama"), token_ids)
    logprobs = logits[34:-1].log_softmax(-1).amax(-1)

    assert (result["output_ids"].tolist(), result["sequence_length"].tolist()) == (
        [token_ids],
        [43],
    )
    np.testing.assert_allclose(result["output_log_probs"], [logprobs], atol=1e-4)
    np.testing.assert_allclose(result["cum_log_probs"], [logprobs.sum()], atol=1e-3)
    np.testing.assert_allclose(result["context_logits"], logits[:35], atol=1e-4)
    np.testing.assert_allclose(result["generation_logits"], [logits[34:-1]], atol=1e-4)

    names = ["kv_cache_alloc_new_blocks", "kv_cache_reused_blocks", "sequence_index"]
    chosen = client.infer(
        "m", tensors(PROMPT), outputs=list(map(triton.InferRequestedOutput, names))
    )
    assert {k: v.item() for k, v in arrays(chosen).items()} == dict(
        zip(names, [1, 2, 0], strict=True)
    )


@pytest.mark.parametrize(
    ("inputs", "settings"),
    [
        ({"temperature": 2.0}, {}),
        ({"runtime_top_k": 1, "runtime_top_p": 0.5}, {}),
        ({"runtime_top_k": 50, "runtime_top_p": 0.0}, {"temperature": 1, "top_k": 50, "seed": 0}),
        (
            {"runtime_top_p": 0.5, "seed": 7, "temperature": 0.5},
            {"temperature": 0.5, "top_p": 0.5, "seed": 7},
        ),
        (
            {"repetition_penalty": 0.5, "frequency_penalty": 0.25},
            {"repetition_penalty": 0.5, "frequency_penalty": 0.25},
        ),
        ({"embedding_bias": np.eye(1, VOCAB_SIZE, 9, np.float32) * 1e9}, {"logit_bias": {9: 100}}),
        ({"draft_input_ids": [1, 2, 3]}, {}),
    ],
)
def test_sampling_equals_llms(client, sample, inputs, settings):
    assert infer(client, PROMPT, **NEW, **inputs)["output_ids"].tolist() == [
        sample(**settings).token_ids
    ]


def test_what_ends_a_sequence(client, sample):
    def new_ids(**inputs):
        return infer(client, PROMPT, **NEW, **inputs)["output_ids"][0].tolist()

    plain = sample().token_ids
    end = next(i for i in range(2, 8) if plain[i] not in plain[:i])
    assert new_ids(end_id=plain[end]) == plain[:end]
    assert new_ids(end_id=plain[0]) == []
    assert len(new_ids(end_id=plain[0], min_length=3)) >= 3
    word = np.array([[plain[end - 1 : end + 1], [2, -1]]], np.int32)
    assert new_ids(stop_words_list=word) == plain[: end + 1]
    assert new_ids(bad_words_list=word)[: end + 1] != plain[: end + 1]
    assert len(infer(client, PROMPT, 10_000, **NEW)["output_ids"][0]) == 256 - 35


@pytest.mark.parametrize("streams", [False, True])
def test_several_samples(client, sample, streams):
    expected = [sample(temperature=1, top_k=50, seed=seed) for seed in (0, 1)]
    end_id = expected[0].token_ids[3]
    wanted = {"return_log_probs": True, "return_generation_logits": True, "streaming": streams}
    replies = stream(
        client, PROMPT, num_return_sequences=2, runtime_top_k=50, end_id=end_id, **NEW, **wanted
    )
    for index, whole in enumerate(expected):
        own = [reply for reply in replies if reply["sequence_index"] == index]
        count = [*whole.token_ids, end_id].index(end_id)
        assert [i for reply in own for i in reply["output_ids"][0]] == whole.token_ids[:count]
        assert len(own) >= count if streams else len(own) == 1
        logprobs = whole.logprobs.arrays.logprobs[:count, 0].tolist()
        assert own[-1]["output_log_probs"].tolist() == [logprobs + [0] * (8 - count)]
        assert own[-1]["generation_logits"].shape == (1, 1 if streams else 8, VOCAB_SIZE)


def test_a_padded_batch_and_the_final_response(client, sample):
    batch = np.array([PROMPT, PROMPT[:3] + [0] * 32], np.int32)
    with streaming(client) as results:
        inputs = tensors(batch, input_lengths=np.array([[35], [3]], np.int32), **NEW)
        client.async_stream_infer("m", inputs, request_id="x", enable_empty_final_response=True)
    responses = [result.get_response() for result in results.queue]
    assert [(r.id, r.parameters["triton_final_response"].bool_param) for r in responses] == [
        ("x", False),
        ("x", False),
        ("x", True),
    ]
    *replies, last = map(arrays, results.queue)
    by_row = {reply["batch_index"].item(): reply["output_ids"].tolist() for reply in replies}
    assert by_row == {
        0: [sample().token_ids],
        1: infer(client, PROMPT[:3], **NEW)["output_ids"].tolist(),
    }
    assert last == {}


def test_beams(client, tiny, sample):
    end_id = sample(beam_width=3).token_ids[4]
    expected, _ = oracle.beams(tiny("llama"), PROMPT, 3, 8, eos_token_id=end_id, length_penalty=1.0)
    expected = [PROMPT + [i for i in beam if i != end_id] for beam in expected]
    result = infer(
        client, PROMPT, beam_width=3, end_id=end_id, len_penalty=1.0, return_log_probs=True
    )
    lengths = list(map(len, expected))
    assert (result["sequence_length"].tolist(), len(set(lengths)) > 1) == (lengths, True)
    assert result["output_ids"].tolist() == [
        beam + [-1] * (max(lengths) - len(beam)) for beam in expected
    ]
    assert result["output_log_probs"][np.argmin(lengths), -1] == -1

    body = {"use_beam_search": True, "return_token_ids": True}
    reply = client.http.completions.create(
        model="m", prompt=PROMPT, n=3, max_tokens=8, extra_body=body
    )
    assert [choice.token_ids for choice in reply.choices] == oracle.beams(
        tiny("llama"), PROMPT, 3, 8
    )[0]


def test_lora_by_weights_and_then_by_id(client, tiny):
    for adapted in peft_oracle.two_adapters(tiny("llama")):  # other weights under the same id
        weights, config = peft_oracle.as_nvidia_tensors(adapted)
        for given in ({"lora_weights": weights, "lora_config": config}, {}):
            result = infer(
                client, PROMPT, lora_task_id=2**63, return_log_probs=True, **NEW, **given
            )
            expected = peft_oracle.logprobs(adapted, PROMPT, result["output_ids"][0].tolist())
            np.testing.assert_allclose(result["output_log_probs"], [expected], atol=1e-4)


def test_an_id_does_not_overtake_its_weights(client, tiny):
    weights, config = peft_oracle.as_nvidia_tensors(peft_oracle.two_adapters(tiny("llama"))[0])
    with streaming(client) as results:
        for task_id in range(100, 105):
            for given in ({"lora_weights": weights, "lora_config": config}, {}):
                client.async_stream_infer("m", tensors(PROMPT, lora_task_id=task_id, **given))
    assert len({arrays(result)["output_ids"].tobytes() for result in results.queue}) == 1


def test_adapters_by_name_and_their_routes(client, tiny):
    def check(name, adapted):
        body = {"return_token_ids": True}
        [choice] = http.completions.create(
            model=name, prompt=PROMPT, logprobs=0, extra_body=body
        ).choices
        expected = peft_oracle.logprobs(adapted, PROMPT, choice.token_ids)
        assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=1e-4)

    def post(route, **body):
        return http.post(f"/{route}_lora_adapter", body=body, cast_to=object)

    http, (first, second) = client.http, peft_oracle.two_adapters(tiny("llama"))
    path = str(peft_oracle.lora_requests(tiny("llama"))[1].lora_path)
    post("load", lora_name="second", lora_path=path)
    assert [model.id for model in http.models.list()] == ["m", "first", "second"]
    check("first", first)
    check("second", second)
    assert (
        infer(client, PROMPT, model="second")["output_ids"].tolist()
        != infer(client, PROMPT)["output_ids"].tolist()
    )
    for name, where, message in [
        ("m", path, "taken"),
        ("first", path, "configured"),
        ("x", tiny("llama"), "has no"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            post("load", lora_name=name, lora_path=where)
    post("unload", lora_name="second")
    with pytest.raises(openai.NotFoundError):
        check("second", second)


def test_the_routes_are_off_unless_enabled(t5):
    with pytest.raises(openai.BadRequestError, match="enable_lora_routes"):
        t5.http.post(
            "/load_lora_adapter", body={"lora_name": "a", "lora_path": "/"}, cast_to=object
        )


def test_a_prompt_table(client, tiny):
    table = peft_oracle.prompt_table(tiny("llama")).astype(np.float16)
    virtual = [*range(VOCAB_SIZE, VOCAB_SIZE + 5), *PROMPT]
    given = {
        "prompt_embedding_table": table[None],
        "prompt_vocab_size": 5,
        "return_log_probs": True,
    }
    result = infer(client, virtual, **NEW, **given)
    peer, new_ids = (
        peft_oracle.with_prompt_table(tiny("llama"), table),
        result["output_ids"][0].tolist(),
    )
    np.testing.assert_allclose(
        result["output_log_probs"], [peft_oracle.logprobs(peer, PROMPT, new_ids)], atol=1e-4
    )

    body = {"prompt_embedding_table": table.tolist(), "return_token_ids": True, "ignore_eos": True}
    reply = client.http.completions.create(
        model="m", prompt=virtual, max_tokens=8, temperature=0, extra_body=body
    )
    assert reply.choices[0].token_ids == new_ids


def test_a_prediction_is_a_draft(client):
    options = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 10}
    reply = client.http.chat.completions.create(
        **options, logit_bias={64: 100}, prediction={"type": "content", "content": "aaaaaabb"}
    )
    details = reply.usage.completion_tokens_details
    assert reply.choices[0].message.content == "a" * 10
    assert (details.accepted_prediction_tokens >= 6, details.rejected_prediction_tokens >= 2) == (
        True,
        True,
    )


def test_the_decoder_starts_from_pad_id_or_its_own_prompt(t5, tiny):
    greedy = oracle.greedy(tiny("t5"), PROMPT, 8)
    assert infer(t5, PROMPT, pad_id=0)["output_ids"].tolist() == [[0, *greedy]]
    result = infer(t5, PROMPT, 1, decoder_input_ids=[9, 8], return_generation_logits=True)
    assert result["output_ids"][0, :2].tolist() == [9, 8]
    expected = oracle.logits(tiny("t5"), [9, 8], PROMPT)[-1]
    np.testing.assert_allclose(result["generation_logits"][0, 0], expected, atol=1e-4)


ONE_MODULE = np.array([[[1, 0, 1]]], np.int32)
BAD_INPUTS = [
    ("temprature", {"temprature": 1.0}),
    ("temperature", {"temperature": 1}),
    ("end_id", {"end_id": [1, 2]}),
    ("end_id", {"end_id": VOCAB_SIZE}),
    ("input_lengths", {"input_lengths": 99}),
    ("beam_width", {"beam_width": 0}),
    ("streaming", {"beam_width": 2, "streaming": True}),
    ("runtime_top_p", {"runtime_top_p": float("nan")}),
    ("draft_logits", {"draft_logits": 1.0}),
    ("draft_input_ids", {"draft_input_ids": [-1]}),
    ("stop_words_list", {"stop_words_list": [[1], [5]]}),
    ("decoder_input_ids", {"decoder_input_ids": [1]}),
    ("lora_task_id", {"lora_task_id": 404}),
    ("lora_task_id", {"lora_weights": np.ones((1, 1, 9), np.float16), "lora_config": ONE_MODULE}),
    (
        "lora_weights",
        {
            "lora_task_id": 1,
            "lora_weights": np.ones((1, 1, 999), np.float16),
            "lora_config": ONE_MODULE,
        },
    ),
    (
        "lora_config",
        {
            "lora_task_id": 1,
            "lora_weights": np.ones((1, 1, 9), np.float16),
            "lora_config": ONE_MODULE * 13,
        },
    ),
    ("stop", {"stop": 1}),
]


def test_a_bad_tensor_is_named_and_its_stream_carries_on(client, sample):
    short = tensors(PROMPT)
    short[0].set_shape([1, 36])
    requests = [("input_ids", short), ("request_output_len", tensors(PROMPT)[:2])]
    requests += [(name, tensors(PROMPT, **inputs)) for name, inputs in BAD_INPUTS]
    for name, inputs in requests:
        with pytest.raises(InferenceServerException, match=rf"INVALID_ARGUMENT\] {name} "):
            client.infer("m", inputs)
    with streaming(client) as results:
        for _, inputs in [*requests, (None, tensors(PROMPT, **NEW))]:
            client.async_stream_infer("m", inputs)
    [good] = [result for result in results.queue if not isinstance(result, Exception)]
    assert (results.qsize(), arrays(good)["output_ids"].tolist()) == (
        len(requests) + 1,
        [sample().token_ids],
    )
    with pytest.raises(InferenceServerException, match="use ModelStreamInfer"):
        infer(client, PROMPT, num_return_sequences=2)


def test_typed_contents(client, sample):
    values = {"input_ids": PROMPT, "input_lengths": [35], "request_output_len": [8]}
    inputs = [
        {
            "name": name,
            "datatype": "INT32",
            "shape": [1, len(ids)],
            "contents": {"int_contents": ids},
        }
        for name, ids in values.items()
    ]
    with grpc.insecure_channel(f"127.0.0.1:{client.port}") as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        response = stub.ModelInfer(service_pb2.ModelInferRequest(model_name="m", inputs=inputs))
    assert (
        np.frombuffer(response.raw_output_contents[0], np.int32)[35:].tolist() == sample().token_ids
    )


async def running(client, count):
    await eventually(lambda: client.http.engine.stats.num_running, lambda now: now == count)


@pytest.mark.parametrize("request_id", ["", "7"])
async def test_a_stop_ends_only_its_own_streams_request(t5, request_id):
    with (
        triton.InferenceServerClient(f"127.0.0.1:{t5.port}") as other,
        streaming(other, cancel=True) as theirs,
    ):
        other.async_stream_infer("m", tensors(PROMPT, ENDLESS), request_id=request_id)
        with streaming(t5) as results:
            t5.async_stream_infer(
                "m", tensors(PROMPT, ENDLESS, streaming=True), request_id=request_id
            )
            await running(t5, 2)
            for _ in range(2):
                t5.async_stream_infer("m", stop_tensors(), request_id=request_id)
        await running(t5, 1)
        assert theirs.empty()
    replies = list(map(arrays, results.queue))
    assert replies.count({}) == 2
    assert 0 < sum(reply["sequence_length"].item() for reply in replies if reply) < ENDLESS
    await eventually(lambda: t5.http.engine.stats, is_idle)  # the other was cancelled


@pytest.mark.parametrize("way", ["stop", "stop from elsewhere", "cancel"])
async def test_ending_a_unary_call(t5, way):
    results = queue.Queue()
    inputs = tensors(PROMPT, ENDLESS, **NEW)
    call = t5.async_infer(
        "m", inputs, lambda result, error: results.put(error or result), request_id=way
    )
    await running(t5, 1)
    if way == "cancel":
        call.cancel()
        assert results.get(timeout=60).status() == "StatusCode.CANCELLED"
    else:
        if way == "stop":
            assert arrays(t5.infer("m", stop_tensors(), request_id=way)) == {}
        else:
            with streaming(t5):
                t5.async_stream_infer("m", stop_tensors(), request_id=way)
        assert arrays(results.get(timeout=60))["sequence_length"] < ENDLESS
    await eventually(lambda: t5.http.engine.stats, is_idle)
