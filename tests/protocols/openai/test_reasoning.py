"""Reasoning and tool formats in a chat."""

import json
import re

import jsonschema
import openai
import pytest

from tests.support.local_server import http_for
from tests.support.markup import CITY, published_template, saying

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
OSLO = '{"city": "Oslo"}'
CALL = f'{{"name": "weather", "arguments": {OSLO}}}'
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
AS_CITY = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}


def chat(agent, template=None, messages=HI, **fields):
    if template is not None:
        fields["chat_template"] = template if "{" in template else published_template(template)
    return agent.chat.completions.create(model="m", messages=messages, extra_body=fields)


def parts(reply):
    message = reply.choices[0].message
    assert message.model_extra.get("reasoning") == message.model_extra.get("reasoning_content")
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return message.model_extra.get("reasoning"), message.content, calls


def reasoning_tokens(reply):
    return reply.usage.completion_tokens_details.reasoning_tokens


def generating(prompt):
    return PLAIN + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


@pytest.mark.parametrize(
    ("template", "output", "expected"),
    [
        ("qwen3", "<think>\nHm\n</think>\n\nYes", ("Hm", "Yes")),
        ("qwen3", "Yes <think>a</think>", (None, "Yes <think>a</think>")),
        ("qwen3_5_think", "Hm</think>Yes", ("Hm", "Yes")),
        ("qwen3_5_nothink", "<think>a</think>", (None, "<think>a</think>")),
        (generating("assistant: <think>So,"), " hm</think>Yes", (" hm", "Yes")),
        (PLAIN + "assistant: <think> ", "Hm</think>Yes", ("Hm", "Yes")),
        (generating("assistant:"), "a</think>b", (None, "a</think>b")),
        ("mistral_medium_3_5", "[THINK]Hm[/THINK]<|im_start|>Yes", ("Hm", "Yes")),
        ("gemma4", "<|channel>thought\nHm<channel|>Yes", ("Hm", "Yes")),
    ],
)
def test_the_last_turn_of_the_prompt_decides_the_first_state(agent, template, output, expected):
    with saying(agent, output):
        reply = chat(agent, template, [{"role": "user", "content": "</think> or <think>"}])
    assert parts(reply) == (*expected, [])


def test_reasoning_is_streamed_counted_and_may_be_hidden(agent):
    with saying(agent, *["<think>abc</think>de"] * 3):
        usage = {"include_usage": True}
        *chunks, last = agent.chat.completions.create(
            model="m", messages=HI, stream=True, stream_options=usage
        )
        hidden = chat(agent, include_reasoning=False)
        cut_off = chat(agent, max_tokens=3)

    deltas = [chunk.choices[0].delta for chunk in chunks]
    thoughts = [delta.reasoning for delta in deltas if "reasoning" in delta.model_extra]
    assert (len(thoughts) > 1, "".join(thoughts)) == (True, "abc")
    assert "".join(delta.content for delta in deltas) == "de"
    assert (reasoning_tokens(last), reasoning_tokens(hidden)) == (3, 3)
    assert parts(hidden) == (None, "de", [])
    assert (parts(cut_off), cut_off.choices[0].finish_reason) == (("ab", None, []), "length")


@pytest.mark.parametrize(
    ("template", "output"),
    [
        ("qwen3", f"<think>Hm</think><tool_call>{CALL}</tool_call>"),
        ("mistral_medium_3_5", f"[THINK]Hm[/THINK][TOOL_CALLS]weather[ARGS]{OSLO}"),
        (
            "qwen3_5_think",
            "Hm</think><tool_call><function=weather><parameter=city>Oslo</parameter></function>",
        ),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary"
            f" to=functions.weather <|constrain|>json<|message|>{OSLO}<|call|>never written",
        ),
    ],
)
def test_a_call_and_its_reasoning_go_back_into_the_template(agent, template, output):
    with saying(agent, output, output, "") as prompts:
        reply = chat(agent, template, tools=TOOLS)
        cut_off = chat(agent, template, tools=TOOLS, max_tokens=reply.usage.completion_tokens - 4)
        message = reply.choices[0].message.to_dict()
        del message["reasoning_content"]
        call_id = message["tool_calls"][0]["id"]
        result = {"role": "tool", "tool_call_id": call_id, "content": "rain"}
        chat(agent, template, [*HI, message, result], tools=TOOLS)

    assert parts(reply) == ("Hm", None, [("weather", OSLO)])
    assert (reply.choices[0].finish_reason, reasoning_tokens(reply)) == ("tool_calls", 2)
    assert (len(call_id) == 9 and call_id.isalnum()) == ("mistral" in template)
    assert "weather" in cut_off.choices[0].message.content
    assert cut_off.choices[0].message.tool_calls is None
    assert all(text in prompts[-1] for text in ("Hm", "Oslo", "rain"))


@pytest.mark.parametrize("template", ["gptoss", "llama3_1", "qwen3"])
def test_parallel_calls_and_their_preamble_all_reach_the_template(agent, template):
    calls = [
        {"id": city, "function": {"name": "weather", "arguments": f'{{"city": "{city}1"}}'}}
        for city in ("Oslo", "Rome")
    ]
    turn = {"role": "assistant", "content": "Wait.", "reasoning": "Hm", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": c["id"], "content": f"{c['id']}2"} for c in calls]
    with saying(agent, "") as prompts:
        chat(agent, template, [*HI, turn, *results], tools=TOOLS)

    found = re.findall(r"Hm|Wait|Oslo\d|Rome\d", prompts[0])
    assert (
        found
        == {
            "gptoss": ["Hm", "Wait", "Oslo1", "Oslo2", "Rome1", "Rome2"],
            "llama3_1": ["Oslo1", "Oslo2", "Rome1", "Rome2"],
            "qwen3": ["Hm", "Wait", "Oslo1", "Rome1", "Oslo2", "Rome2"],
        }[template]
    )


def test_a_stop_string_carries_out_no_call_that_was_only_considered(agent):
    thought = f"Or <tool_call>{CALL}</tool_call> but"
    with saying(agent, f"<think>{thought}!</think>No"):
        assert parts(chat(agent, tools=TOOLS, stop=["!"])) == (thought, None, [])


def test_every_analysis_of_harmony_counts(agent):
    analysis = "<|channel|>analysis<|message|>abc<|end|><|start|>assistant"
    with saying(agent, f"{analysis * 2}<|channel|>final<|message|>Yes"):
        reply = chat(agent, "gptoss")
    assert (parts(reply), reasoning_tokens(reply)) == (("abcabc", "Yes", []), 6)


def test_effort_goes_to_the_template(agent):
    template = "{{ reasoning_effort }} {{ enable_thinking }}"
    with saying(agent, "", "", "") as prompts:
        chat(agent, template, reasoning_effort="low")
        chat(agent, template, reasoning_effort="none")
        own = {"enable_thinking": False}
        chat(agent, template, reasoning_effort="high", chat_template_kwargs=own)
    assert prompts == ["low True", "none False", "high False"]


@pytest.mark.parametrize("template", ["gptoss", "qwen3_5_think", "qwen3"])
def test_no_system_message_is_lost(agent, template):
    messages = [{"role": "system", "content": "First"}, {"role": "developer", "content": "Second"}]
    with saying(agent, "") as prompts:
        chat(agent, template, messages + HI)
    assert ("First" in prompts[0], "Second" in prompts[0]) == (True, True)


def opening_bias(agent, text):
    """Makes the random model begin with a tag, where a grammar allows it."""
    token_ids = agent.engine.tokenizer.encode(text, add_special_tokens=False)
    return dict.fromkeys(token_ids, 20)


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "mistral_medium_3_5"])
@pytest.mark.parametrize("budget", [0, 7])
def test_grammars_bind_after_the_budget(agent, template, budget):
    bias = opening_bias(agent, "[THINK]" if "mistral" in template else "<think>")
    common = {"thinking_token_budget": budget, "logit_bias": bias, "seed": 0}
    answer = chat(agent, template, response_format=AS_CITY, **common)
    called = chat(
        agent, template, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, **common
    )

    assert (reasoning_tokens(answer), reasoning_tokens(called)) == (budget, budget)
    jsonschema.validate(json.loads(answer.choices[0].message.content), CITY)
    [(_, arguments)] = parts(called)[2]
    jsonschema.validate(json.loads(arguments), CITY)


@pytest.mark.parametrize(
    "answer", [{"response_format": AS_CITY}, {"guided_regex": '\\{"city": "Rome"\\}'}]
)
def test_harmony_reasons_or_not_and_then_answers_or_calls(agent, answer):
    reply = chat(agent, "gptoss", tools=TOOLS, thinking_token_budget=3, n=24, seed=0, **answer)
    kinds = set()
    for choice in reply.choices:
        calls = choice.message.tool_calls
        text = calls[0].function.arguments if calls else choice.message.content
        jsonschema.validate(json.loads(text), CITY)
        kinds.add(("reasoning" in choice.message.model_extra, choice.finish_reason))
    assert len(kinds) == 4


def test_completions_stay_raw(agent):
    with saying(agent, "<think>a</think>b"):
        reply = agent.completions.create(model="m", prompt="a")
    assert reply.choices[0].text == "<think>a</think>b"

    with http_for(agent) as http:
        body = {"prompt": "<think>", "guided_regex": "x", "seed": 0, "max_tokens": 9}
        [at_once] = http.post("/v1/completions", json=body).json()["choices"]
        body["thinking_token_budget"] = 0
        [later] = http.post("/v1/completions", json=body).json()["choices"]
    assert (at_once["text"], later["text"]) == ("x", "</think>x")
    with pytest.raises(openai.BadRequestError, match="thinking_token_budget"):
        chat(agent, thinking_token_budget=-2)
