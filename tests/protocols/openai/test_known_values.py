"""Small inputs on which other engines broke. The numbers are transformers' in float32."""

import json

import openai
import pytest

from octavo import LLM, SamplingParams
from tests.support import oracle
from tests.support.local_server import local_server
from tests.support.names import CAT, GPT2, HOUSE, T5
from tests.support.tiny_models import BOS, random_prompts

pytestmark = pytest.mark.slow

GPT2_EOS = 50256
PLAIN_TEMPLATE = "{{ messages[0].content }}"


@pytest.fixture(scope="module")
def client(tmp_path_factory, gpt2):
    folder = tmp_path_factory.mktemp("tokenizer")
    gpt2.get_tokenizer().save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(PLAIN_TEMPLATE)
    with local_server(GPT2, tokenizer=folder, num_kv_blocks=256) as client:
        yield client


def complete(client, prompt, extra=None, **options):
    return client.completions.create(
        model="m", prompt=prompt, **{"temperature": 0} | options, extra_body=extra
    )


def texts(stream):
    return [chunk.choices[0].text for chunk in stream]


def test_scoring_alone(client):
    reply = complete(client, CAT, echo=True, logprobs=1, max_tokens=0)
    first, *rest = reply.choices[0].logprobs.token_logprobs
    assert (first, reply.choices[0].text, reply.usage.completion_tokens) == (None, CAT, 0)
    assert rest == pytest.approx([-9.1956, -7.2592, -1.4963, -0.7903, -5.5105], abs=2e-4)


@pytest.mark.parametrize(
    ("add_bos", "perplexity", "num_tokens"), [(None, 127.79, 5), (True, 97.33, 6)]
)
def test_perplexity(client, gpt2, add_bos, perplexity, num_tokens):
    [result] = gpt2.perplexity([CAT], add_bos=add_bos)
    assert (result.perplexity, result.num_tokens) == (
        pytest.approx(perplexity, abs=0.01),
        num_tokens,
    )
    reply = client.post("/perplexity", cast_to=object, body={"prompt": CAT, "add_bos": add_bos})
    assert reply["data"] == [{"index": 0, **result.to_json()}]


def test_zero_is_a_value(client):
    first, again = (
        complete(client, CAT, temperature=1, seed=0, logprobs=0).choices[0] for _ in range(2)
    )
    assert first == again
    assert [list(top) for top in first.logprobs.top_logprobs] == [
        [t] for t in first.logprobs.tokens
    ]
    [ended] = complete(client, CAT, {"stop_token_ids": [0]}, logit_bias={0: 100}).choices
    assert (ended.finish_reason, ended.stop_reason) == ("stop", 0)


@pytest.mark.parametrize("temperature", [0, 0.5, 1])
def test_logprobs_are_raw(client, temperature):
    reply = complete(client, CAT, {"top_k": 1}, temperature=temperature, logprobs=0, max_tokens=1)
    assert reply.choices[0].logprobs.top_logprobs == [{",": pytest.approx(-1.4397, abs=2e-4)}]


def test_minus_infinity_is_strict_json(client):
    response = client.completions.with_raw_response.create(
        model="m",
        prompt=CAT,
        temperature=0.01,
        top_p=0.3,
        logprobs=3,
        max_tokens=1,
        extra_body={"logprobs_mode": "processed_logprobs"},
    )
    [choice] = json.loads(response.text, parse_constant=pytest.fail)["choices"]
    assert list(choice["logprobs"]["top_logprobs"][0].values()) == [0, -9999, -9999]


def test_partial_characters_stay_distinct(client, gpt2):
    [top] = complete(client, "日本語の", logprobs=5, max_tokens=1).choices[0].logprobs.top_logprobs
    assert (len(top), max(top.values())) == (5, pytest.approx(-1.074, abs=1e-3))
    [output] = gpt2.generate("日本語の", SamplingParams(temperature=0, logprobs=5, max_tokens=1))
    [position] = output.outputs[0].logprobs
    assert {164, 17312, 17358} <= position.keys()
    assert {entry.decoded_token: entry for entry in position.values()} == top


def test_bytes_join_to_characters(client):
    reply = client.chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": "🙂🙂🙂🙂"}],
        temperature=0,
        max_tokens=4,
        logprobs=True,
        extra_body={"return_token_ids": True},
    )
    [choice] = reply.choices
    assert choice.token_ids == [8582, 25081] * 2
    assert b"".join(bytes(e.bytes) for e in choice.logprobs.content) == b"\xf0\x9f\x99\x82" * 2


def test_streamed_offsets_equal_unstreamed_ones(client):
    options = {"prompt": "café 🙂 is", "echo": True, "logprobs": 1, "max_tokens": 4}
    [whole] = complete(client, **options).choices
    chunks = complete(client, **options, stream=True)
    offsets = [offset for chunk in chunks for offset in chunk.choices[0].logprobs.text_offset]
    assert offsets == whole.logprobs.text_offset
    for token, offset in list(zip(whole.logprobs.tokens, offsets, strict=True))[-5:]:
        assert whole.text.startswith(token, offset)


def test_prompts_around_a_block_boundary_scored_twice(gpt2):
    params = SamplingParams(max_tokens=0, prompt_logprobs=1)
    for prompt in random_prompts(15, 16, 17, 32, 33):
        [cold], [warm] = (gpt2.generate(prompt, params) for _ in range(2))
        assert warm.prompt_logprobs == cold.prompt_logprobs
        assert warm.num_cached_tokens == len(prompt) - 1
        oracle.assert_logprobs_match(GPT2, warm)


@pytest.mark.parametrize("length", [15, 16, 17, 32, 33])
def test_a_scorer_preempted_in_mid_prefill(length):
    # The pool is full once both are admitted, so the older one's next block preempts the scorer.
    llm = LLM(GPT2, dtype="float32", num_kv_blocks=1 + -(-length // 16), max_num_batched_tokens=3)
    older = SamplingParams(max_tokens=8, ignore_eos=True)  # or it may end before its next block
    params = [older, SamplingParams(max_tokens=0, prompt_logprobs=1)]
    _, scored = llm.generate(random_prompts(13, length), params)
    assert llm._engine.scheduler.stats().num_preemptions == 1
    oracle.assert_logprobs_match(GPT2, scored)


def test_no_text_changes_no_number(client, tiny):
    def numbers(detokenize):
        extra = {"detokenize": detokenize, "prompt_logprobs": 2, "return_token_ids": True}
        [choice] = complete(client, "1, 2, 3, 4,", extra, stop="6, 7").choices
        scores = [{i: e["logprob"] for i, e in p.items()} for p in choice.prompt_logprobs[1:]]
        return choice.token_ids, choice.stop_reason, scores

    assert numbers(False) == numbers(True)
    with (
        local_server(tiny("llama"), skip_tokenizer_init=True) as bare,
        pytest.raises(openai.BadRequestError, match="stop needs a tokenizer"),
    ):
        complete(bare, [1], stop="a")


def test_the_harness_gets_one_entry_more_than_its_prompt_even_at_eos(client):
    prompts = [[464, 3797], [464]]
    extra = {"until": ["x"], "logit_bias": {GPT2_EOS: 100}}
    reply = complete(
        client, prompts, extra, echo=True, logprobs=1, max_tokens=1, stop=list("abcde")
    )
    assert [len(choice.logprobs.token_logprobs) for choice in reply.choices] == [3, 2]
    assert [choice.finish_reason for choice in reply.choices] == ["stop", "stop"]


def test_t5_streams_its_spaces():
    with local_server(T5) as client:
        assert "".join(texts(complete(client, HOUSE, stream=True))) == "Das Haus ist wunderbar."


@pytest.mark.parametrize(("count", "expected"), [(3, "鬱"), (2, "\ufffd")])
def test_bytes_are_streamed_only_as_whole_characters(client, count, expected):
    options = {"prompt": "鬱鬱鬱鬱", "max_tokens": count, "extra": {"return_token_ids": True}}
    [whole] = complete(client, **options).choices
    assert (whole.token_ids, whole.text) == ([165, 105, 109][:count], expected)
    assert list(filter(None, texts(complete(client, **options, stream=True)))) == [expected]


@pytest.mark.parametrize(("stop", "expected"), [("6, 7", " 5, "), ("6, 9", " 5, 6, 7, 8,")])
def test_nothing_past_a_stop_is_streamed_and_a_near_miss_loses_nothing(client, stop, expected):
    stream = complete(client, "1, 2, 3, 4,", stop=stop, max_tokens=8, stream=True)
    assert "".join(texts(stream)) == expected


def test_chat_has_one_bos_from_every_entry_point(tiny):
    messages = [{"role": "user", "content": "Hi"}]
    llm = LLM(tiny("llama"))
    with local_server(tiny("llama")) as client:
        reply = client.chat.completions.create(
            model="m", messages=messages, max_tokens=1, extra_body={"return_token_ids": True}
        )
    expected = llm.get_tokenizer().apply_chat_template(messages, add_generation_prompt=True)
    assert expected["input_ids"].count(BOS) == 1
    assert reply.choices[0].prompt_token_ids == expected["input_ids"]
    assert llm.chat(messages)[0].prompt_token_ids == expected["input_ids"]
