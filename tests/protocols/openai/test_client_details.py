"""The shapes, words and headers that clients match on, and every field that vLLM takes."""

import httpx2 as httpx
import openai
import pytest

from octavo import __version__
from octavo.calls.errors import NonRetryableError
from octavo.engine.errors import UnavailableError
from octavo.protocols.http.errors import error_response

MESSAGES = [{"role": "user", "content": "Hi"}]
PROMPTS = {"/v1/completions": {"prompt": "a"}, "/v1/chat/completions": {"messages": MESSAGES}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
ORIGIN = "https://app.example.com"

# Of completions and chat in vLLM 0.35: those with a default that is not null, and then the rest.
VLLM_DEFAULTS = {
    **dict.fromkeys(["min_tokens", "priority", "routed_experts_prompt_start"], 0),
    **dict.fromkeys(["bad_words", "stop", "stop_token_ids"], ()),
    **dict.fromkeys(["length_penalty", "n"], 1),
    **dict.fromkeys(["include_reasoning", "spaces_between_special_tokens"], True),
    **dict.fromkeys(
        """continue_final_message echo ignore_eos include_stop_str_in_output return_token_offsets
        return_weight_versions stream use_beam_search""".split(),
        False,
    ),
    "mm_payload": "tensors",
}
VLLM_FIELDS = [
    *VLLM_DEFAULTS,
    *"""add_generation_prompt add_special_tokens allowed_token_ids cache_salt chat_template
    chat_template_kwargs documents ec_transfer_params frequency_penalty kv_transfer_params
    logit_bias logprob_token_ids logprobs max_completion_tokens max_tokens media_io_kwargs messages
    min_p mm_processor_kwargs model parallel_tool_calls presence_penalty prompt prompt_embeds
    prompt_logprobs reasoning_effort repetition_detection repetition_penalty request_id
    response_format return_mm_kwargs return_prompt_text return_token_ids return_tokens_as_token_ids
    seed session_id skip_special_tokens stream_interval stream_options structured_outputs suffix
    temperature thinking_token_budget tool_choice tools top_k top_logprobs top_p
    truncate_prompt_tokens truncation_side user vllm_xargs watermarking""".split(),
]


def post(http, route, **body):
    return http.post(route, json=body)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": "a" * 300}),
        ("/v1/completions", {"prompt": ["a", "b" * 300]}),
        ("/v1/completions", {"prompt": "a" * 90_000}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 256}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a" * 300}]}),
        ("/v1/chat/completions", {"messages": MESSAGES, "max_completion_tokens": 256}),
        ("/generate", {"prompt_token_ids": [1] * 300}),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_context_overflow_has_openais_code_and_words(http, route, body, stream):
    response = post(http, route, **body, stream=stream)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert "This model's maximum context length is 256 tokens" in error["message"]


def test_each_choice_of_a_chat_opens_with_the_role_alone(guarded):
    options = {"model": "m", "messages": MESSAGES, "n": 2, "max_tokens": 1, "seed": 0}
    forced = {"logit_bias": {64: 100}}
    chunks = guarded.chat.completions.create(**options, **forced, stream=True)
    choices = [chunk.choices[0] for chunk in chunks]
    for index in range(2):
        deltas = [
            (c.delta.role, c.delta.content, c.finish_reason) for c in choices if c.index == index
        ]
        assert deltas == [("assistant", "", None), (None, "a", "length")]


def test_a_chat_has_its_prompts_logprobs_at_the_top_and_in_the_choice(http):
    body = {"messages": MESSAGES, "max_tokens": 1, "prompt_logprobs": 1, "return_token_ids": True}
    reply = post(http, "/v1/chat/completions", **body).json()
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]
    for name in ("prompt_logprobs", "prompt_token_ids"):
        assert reply[name] == reply["choices"][0][name]


def test_the_version_needs_no_key(http):
    assert httpx.get(http.base_url.join("/version")).json() == {"version": __version__}


@pytest.mark.parametrize(("origin", "allowed"), [(ORIGIN, ORIGIN), ("https://other.test", None)])
def test_only_a_listed_origin_may_call_from_a_browser(http, origin, allowed):
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    url = http.base_url.join("/v1/completions")
    preflight = httpx.options(url, headers={"Origin": origin, **asking})
    refusal = httpx.post(url, headers={"Origin": origin})
    assert (preflight.status_code, refusal.status_code) == (200 if allowed else 400, 401)
    for response in (preflight, refusal):
        assert response.headers.get("access-control-allow-origin") == allowed


@pytest.mark.parametrize(
    ("error", "retries"),
    [(UnavailableError("no replica"), 2), (NonRetryableError("no failover"), 0)],
)
def test_openais_client_repeats_a_call_unless_that_does_harm(error, retries, monkeypatch):
    def refuse(request):
        requests.append(request)
        response = error_response(error, {"path": "/generate", "root_path": ""})
        return httpx.Response(response.status_code, headers=response.headers, content=response.body)

    requests = []
    monkeypatch.setattr("time.sleep", lambda _: None)
    transport = httpx.Client(transport=httpx.MockTransport(refuse))
    client = openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="k", http_client=transport)
    with pytest.raises(openai.InternalServerError):
        client.completions.create(model="m", prompt="a")
    assert len(requests) == 1 + retries


def test_a_request_id_names_the_reply(http):
    replies = [post(http, route, **body, request_id="a 1") for route, body in PROMPTS.items()]
    assert [reply.json()["id"] for reply in replies] == ["cmpl-a 1", "chatcmpl-a 1"]
    forged = post(http, "/v1/completions", prompt="a", request_id="a\nforged log line")
    assert forged.json()["error"]["param"] == "request_id"


def test_completions_read_a_chats_logprobs_as_it_is_meant(http):
    def logprobs(value):
        reply = post(http, "/v1/completions", prompt="a", temperature=0, logprobs=value)
        return reply.json()["choices"][0]["logprobs"]

    assert logprobs(False) is None
    assert logprobs(True) == logprobs(1)


@pytest.mark.parametrize("name", ["max_tokens", "n", "seed", "temperature", "prompt_logprobs"])
@pytest.mark.parametrize("route", PROMPTS)
def test_true_is_not_a_number(http, route, name):
    assert post(http, route, **PROMPTS[route], **{name: True}).json()["error"]["param"] == name


@pytest.mark.parametrize(
    "field", [{"guided_regex": "a"}, {"response_format": {"type": "json_object"}}]
)
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "f"}}])
def test_a_forced_tool_does_not_drop_another_format(http, choice, field):
    body = {"messages": MESSAGES, "tools": TOOLS, "tool_choice": choice, **field}
    assert post(http, "/v1/chat/completions", **body).json()["error"]["param"] in field


@pytest.mark.slow
@pytest.mark.parametrize("route", PROMPTS)
def test_every_field_of_vllm_is_honoured_or_refused_by_name(http, route):
    """No field takes this value, so only one that is dropped unread lets it pass."""
    nonsense = [{"nonsense": [True]}]
    ignored = set()
    for name in VLLM_FIELDS:
        reply = post(http, route, **PROMPTS[route] | {"max_tokens": 1, name: nonsense}).json()
        if reply.get("error", {}).get("param") != name:
            ignored.add(name)
    assert ignored == {"session_id", "user"}  # mere labels


def test_vllms_defaults_pass(http):
    """As a proxy sends them, after it has parsed a request with vLLM's schema."""
    for route, body in PROMPTS.items():
        response = post(http, route, **VLLM_DEFAULTS, **body, max_tokens=1)
        assert response.status_code == 200, response.text
