"""`/v1/responses` and `/v1/messages`, through their own clients."""

import json
import re

import anthropic
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from octavo.engine.errors import EngineError
from tests.support.local_server import client_for, http_for
from tests.support.markup import CITY, saying

OSLO = '{"city": "Oslo"}'
CALL = f'<tool_call>{{"name": "weather", "arguments": {OSLO}}}</tool_call>'
FIRST_TURN = f"<think>Hm</think>Wait.{CALL}{CALL}"
ASK = {"role": "user", "content": "Rain?"}
FUNCTION = {"name": "weather", "description": "Of a city.", "parameters": CITY}
FLAT = {"type": "function", **FUNCTION}
ANTHROPIC_TOOL = {"name": "weather", "description": "Of a city.", "input_schema": CITY}
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def claude(agent):
    url = str(agent.base_url).removesuffix("v1/")
    with anthropic.Anthropic(base_url=url, api_key=agent.api_key, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def plain(agent):
    with http_for(agent) as client:
        yield client


def over_chat(client, **options):
    messages = [{"role": "system", "content": "Be brief."}, ASK]
    options |= {"model": "m", "tools": [{"type": "function", "function": FUNCTION}]}
    for _ in range(2):
        stream = client.chat.completions.create(messages=messages, stream=True, **options)
        deltas = [chunk.choices[0].delta.to_dict() for chunk in stream]
        turn = {key: "".join(d.get(key) or "" for d in deltas) for key in ("reasoning", "content")}
        calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
        messages.append({"role": "assistant", "tool_calls": calls, **turn})
        messages += [{"role": "tool", "tool_call_id": c["id"], "content": "rain"} for c in calls]
    return turn["content"]


def over_responses(client, **options):
    items = [ASK]
    options |= {"model": "m", "instructions": "Be brief.", "tools": [FLAT]}
    for _ in range(2):
        with client.responses.stream(input=items, **options) as stream:
            response = stream.get_final_response()
        items += response.output
        calls = [item for item in response.output if item.type == "function_call"]
        items += [
            {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
            for call in calls
        ]
    return response.output_text


def over_messages(client, **options):
    messages = [ASK]
    system = ["x-anthropic-billing-header: 1", "Be brief."]
    options |= {"model": "m", "tools": [ANTHROPIC_TOOL], "max_tokens": 300}
    options["system"] = [{"type": "text", "text": text} for text in system]
    for _ in range(2):
        with client.messages.stream(messages=messages, **options) as stream:
            blocks = stream.get_final_message().content
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": "rain"}
            for block in blocks
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    return blocks[-1].text


def test_a_tool_conversation_is_the_same_on_all_three_routes(agent, claude):
    with saying(agent, *[FIRST_TURN, "It rains."] * 3) as prompts:
        answers = over_chat(agent), over_responses(agent), over_messages(claude)
    assert answers == ("It rains.",) * 3
    assert prompts[:2] == prompts[2:4] == prompts[4:]
    assert [prompts[1].count(text) for text in ("Hm", "Wait.", OSLO, "rain")] == [1, 1, 2, 2]


@pytest.mark.slow
async def test_the_agents_sdk_runs_a_tool(agent):
    import agents

    agents.set_tracing_disabled(True)

    @agents.function_tool
    def weather(city: str) -> str:
        return f"rain in {city}"

    async with client_for(agent.base_url.port, openai.AsyncOpenAI, agent.api_key) as client:
        model = agents.OpenAIResponsesModel("m", client)
        with saying(agent, FIRST_TURN, "It rains.") as prompts:
            run = agents.Runner.run_streamed(agents.Agent("a", model=model, tools=[weather]), "?")
            names = [getattr(event, "name", None) async for event in run.stream_events()]
    assert (run.final_output, names.count("tool_output")) == ("It rains.", 2)
    assert (prompts[1].count("rain in Oslo"), prompts[1].count("Hm")) == (2, 1)


def test_a_seed_draws_the_same_tokens_on_all_three_routes(agent, claude):
    own = {"extra_body": {"seed": 1, "guided_regex": "[a-z]{20}", "thinking_token_budget": 2}}
    chat = agent.chat.completions.create(model="m", messages=[ASK], **own)
    response = agent.responses.create(model="m", input="Rain?", **own)
    message = claude.messages.create(model="m", messages=[ASK], max_tokens=40, **own)
    assert chat.choices[0].message.content == response.output_text == message.content[-1].text

    counted = claude.messages.count_tokens(model="m", messages=[ASK]).input_tokens
    assert message.usage.cache_read_input_tokens > 0
    whole_input = message.usage.input_tokens + message.usage.cache_read_input_tokens
    assert counted == whole_input == response.usage.input_tokens == chat.usage.prompt_tokens


def events_of(reply):
    events = []
    for text in reply.text.removesuffix("\n\n").split("\n\n"):
        name, data = text.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def test_the_events_of_a_response_are_valid_and_add_up(agent, plain):
    body = {"input": "Rain?", "tools": [FLAT | {"strict": False}]}
    with saying(agent, FIRST_TURN, FIRST_TURN):
        events = events_of(plain.post("/v1/responses", json=body | {"stream": True}))
        whole = Response.model_validate(plain.post("/v1/responses", json=body).json())

    for number, event in enumerate(events):
        assert EVENT.validate_python(event).sequence_number == number
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    deltas = "".join(event.get("delta", "") for event in events)
    assert deltas == f"HmWait.{OSLO}{OSLO}"
    kinds = ["reasoning", "message", "function_call", "function_call"]
    assert [item.type for item in whole.output] == [item["type"] for item in done] == kinds
    assert (whole.status, whole.usage.output_tokens_details.reasoning_tokens) == ("completed", 2)


def test_what_codex_sends(agent):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    patch = {"type": "custom", "name": "patch", "format": grammar}
    items = [
        {"type": "additional_tools", "tools": [patch]},
        {"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
        {"type": "reasoning", "summary": [], "encrypted_content": "abc"},
        ASK,
    ]
    options = {
        "model": "m",
        "tools": [{"type": "namespace", "name": "sky", "tools": [FLAT]}],
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"verbosity": "low"},
        "store": True,
        "prompt_cache_key": "k",
        "extra_body": {"client_metadata": {"a": "b"}},
    }
    custom_call = '<tool_call>{"name": "patch", "arguments": {"input": "+a"}}</tool_call>'
    with saying(agent, CALL.replace("weather", "sky__weather") + custom_call, "") as prompts:
        with agent.responses.stream(input=items, **options) as stream:
            called, patched = stream.get_final_response().output
        result = {"type": "custom_tool_call_output", "call_id": patched.call_id, "output": "done"}
        agent.responses.create(input=[*items, called, patched, result], **options)

    assert (called.namespace, called.name, called.arguments) == ("sky", "weather", OSLO)
    assert (patched.type, patched.name, patched.input) == ("custom_tool_call", "patch", "+a")
    assert "start: PATCH" in prompts[0]
    assert '{"name": "patch", "arguments": {"input": "+a"}}' in prompts[1]
    assert f'{{"name": "sky__weather", "arguments": {OSLO}}}' in prompts[1]


def test_formats_forced_calls_and_budgets(agent, claude):
    think = {agent.engine.tokenizer.added_ids["<think>"]: 20}
    form = {"type": "json_schema", "schema": CITY}
    common = {"model": "m", "extra_body": {"thinking_token_budget": 0}}
    answer = agent.responses.create(input="a", text={"format": form | {"name": "c"}}, **common)
    named = {"type": "function", "name": "weather"}
    call = agent.responses.create(input="a", tools=[FLAT], tool_choice=named, **common).output[-1]
    assert list(json.loads(answer.output_text)) == list(json.loads(call.arguments)) == ["city"]

    common = {
        "model": "m",
        "messages": [ASK],
        "max_tokens": 99,
        "extra_body": {"logit_bias": think},
    }
    thought, use = claude.messages.create(
        tools=[ANTHROPIC_TOOL],
        tool_choice={"type": "tool", "name": "weather"},
        thinking={"type": "enabled", "budget_tokens": 2},
        **common,
    ).content
    assert (thought.thinking, list(use.input)) == ("<think>" * 2, ["city"])
    off = {"type": "disabled"}
    [text] = claude.messages.create(output_config={"format": form}, thinking=off, **common).content
    assert list(json.loads(text.text)) == ["city"]


def test_endings(agent, claude):
    ask = {"model": "m", "messages": [ASK], "tools": [ANTHROPIC_TOOL]}
    with saying(agent, CALL, CALL, CALL, "a. b", "c", "s.") as prompts:
        response = agent.responses.create(model="m", input="a", tools=[FLAT], max_output_tokens=9)
        messages = [
            claude.messages.create(max_tokens=9, **ask),
            claude.messages.create(max_tokens=99, **ask),
            claude.messages.create(max_tokens=99, stop_sequences=["."], **ask),
            claude.messages.create(max_tokens=99, **ask),
        ]
        begun = {"role": "assistant", "content": "It rain"}
        claude.messages.create(model="m", messages=[ASK, begun], max_tokens=9)

    assert (response.status, response.output_text) == ("incomplete", '<tool_call>{"name":')
    assert response.incomplete_details.reason == "max_output_tokens"
    assert [(message.stop_reason, message.stop_sequence) for message in messages] == [
        ("max_tokens", None),
        ("tool_use", None),
        ("stop_sequence", "."),
        ("end_turn", None),
    ]
    assert prompts[-1].endswith("It rain")


def test_a_late_error_and_a_long_call_are_events(agent, claude, plain, monkeypatch):
    monkeypatch.setattr("octavo.protocols.openai.block_reply._KEEP_ALIVE_S", 0)
    lost = (CALL, EngineError("lost"))
    ask = {"model": "m", "messages": [ASK], "tools": [ANTHROPIC_TOOL], "max_tokens": 99}
    with saying(agent, lost, lost, lost):
        *before, last = agent.responses.create(model="m", input="a", tools=[FLAT], stream=True)
        events = events_of(plain.post("/v1/messages?beta=true", json=ask | {"stream": True}))
        with pytest.raises(anthropic.APIStatusError, match="lost"):
            list(claude.messages.create(stream=True, **ask))
    assert (last.type, last.response.error.message) == ("response.failed", "lost")
    assert [event.type for event in before[1:3]] == ["response.in_progress"] * 2
    assert {event["type"] for event in events} == {"message_start", "ping", "error"}


def message_with(part):
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"previous_response_id": "r"}, "previous_response_id"),
        ({"conversation": "c"}, "conversation"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"n": 2}, "n is not supported"),
        ({"max_completion_tokens": 2}, "max_completion_tokens"),
        ({"input": [{"role": "tool", "content": "a"}]}, "one of the roles"),
        ({"tools": [{"type": "web_search"}]}, "'web_search', which is not supported"),
        ({"tools": [{"type": "function"}]}, "needs a name"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search'"),
        ({"input": message_with({"type": "input_image", "image_url": "x"})}, "'input_image'"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "'item_reference'"),
        ({"input": [{"type": "function_call_output", "call_id": "x", "output": ""}]}, "such call"),
        ({"input": "a" * 5000}, "^input .*maximum context length"),
        ({"max_output_tokens": 5000}, "^max_output_tokens"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "^text.format"),
    ],
)
def test_responses_refuses_by_name(agent, body, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        agent.responses.create(model="m", input="a", extra_body=body)
    assert re.search(words, refusal.value.body["message"])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, "web_search_20250305"),
        ({"mcp_servers": [{"url": "x"}]}, "mcp_servers"),
        ({"messages": message_with({"type": "image", "source": {}})}, "'image'"),
        ({"messages": message_with({"type": "document", "source": {}})}, "'document'"),
        ({"context_management": {"edits": [{"type": "compact"}]}}, "context_management"),
        ({"max_tokens": None}, "max_tokens"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens"),
    ],
)
def test_messages_refuses_by_name(claude, body, words):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        claude.messages.create(model="m", messages=[ASK], max_tokens=1, extra_body=body)
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
    assert words in refusal.value.body["error"]["message"]


def test_the_key_and_stored_responses(agent, plain):
    body = {"messages": [ASK], "max_tokens": 1}
    replies = [
        plain.post("/v1/messages", json=body, headers={"authorization": "", "x-api-key": key})
        for key in (agent.api_key, "wrong")
    ]
    assert [reply.status_code for reply in replies] == [200, 401]
    assert replies[1].json()["error"]["type"] == "authentication_error"
    with pytest.raises(openai.NotFoundError, match="stored responses are not supported"):
        agent.responses.retrieve("resp_1")


KINDS = """message reasoning function_call function_call_output custom_tool_call additional_tools
    input_text text thinking tool_use tool_result function custom namespace""".split()
KEYS = """content summary call_id name arguments input output tools text thinking id tool_use_id
    parameters input_schema description format namespace""".split()
ITEMS = st.recursive(
    st.sampled_from([None, 1, "a", "\ud800", {}, []]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.builds(
            lambda kind, role, rest: dict.fromkeys(KEYS, "a") | {"type": kind, "role": role} | rest,
            st.sampled_from(KINDS),
            st.sampled_from(["user", "assistant", "system", "tool"]),
            st.dictionaries(st.sampled_from(["type", *KEYS]), inner, max_size=3),
        )
    ),
    max_leaves=6,
)


@pytest.mark.slow
@settings(max_examples=150)
@given(st.lists(ITEMS, min_size=1, max_size=3), st.lists(ITEMS, max_size=1))
def test_items_that_no_schema_describes_are_never_a_server_error(plain, items, tools):
    bodies = {
        "/v1/responses": {"input": items, "tools": tools, "max_output_tokens": 1},
        "/v1/messages": {"messages": items, "tools": tools, "max_tokens": 1},
    }
    for route, body in bodies.items():
        headers = {"content-type": "application/json"}
        assert plain.post(route, content=json.dumps(body), headers=headers).status_code < 500
