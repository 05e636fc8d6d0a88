"""Templates get their input in the form that they read. transformers renders what is expected."""

import json

import pytest
from transformers import AutoTokenizer

from octavo import LLM, InvalidRequestError, SamplingParams
from octavo.text.parsers.qwen_xml import QWEN_XML
from octavo.text.tokenizer import Tokenizer
from tests.support.local_server import local_server

TOOLS = [{"type": "function", "function": {"name": "forecast", "parameters": {}}}]
USER = {"role": "user", "content": "Rain?"}
SYSTEM = {"role": "system", "content": "Be brief."}
CALL = {"id": "1", "type": "function", "function": {"name": "forecast", "arguments": {"day": 2}}}
HISTORY = [
    USER,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Sunny", "tool_call_id": "1"},
]

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
NATIVE = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}{% endfor %}"
)
IN_SYSTEM_FIELD = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% if m.role == 'system' and 'tools' in m %}{{ '<t>' + m.tools + '</t>' }}{% endif %}"
    "{% endfor %}"
)
NO_SYSTEM = (
    "{# no tools #}{% for m in messages %}{% if m.role not in ('user', 'assistant') %}"
    "{{ raise_exception('roles') }}{% endif %}{{ m.content }}{% endfor %}"
)
DROPS_SYSTEM = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny("t5"), device="cpu", max_model_len=1024, num_kv_blocks=128)


def prompt_of(llm, messages, template, **options):
    params = SamplingParams(max_tokens=1)
    [output] = llm.chat(messages, params, chat_template=template, use_tqdm=False, **options)
    return output.prompt


def rendered(llm, messages, template, **options):
    tokenizer = llm.get_tokenizer()
    return tokenizer.apply_chat_template(
        messages, chat_template=template, tokenize=False, **options
    )


def test_a_template_that_knows_tools_gets_them_as_they_are(llm):
    expected = rendered(llm, HISTORY, NATIVE, tools=TOOLS)
    assert prompt_of(llm, HISTORY, NATIVE, tools=TOOLS) == expected


@pytest.mark.parametrize("system", [[], [SYSTEM]])
def test_tools_go_into_the_system_message_if_it_is_read_there(llm, system):
    carrier = {"role": "system", "content": "", **dict(*system), "tools": json.dumps(TOOLS)}
    expected = rendered(llm, [carrier, USER], IN_SYSTEM_FIELD)
    assert prompt_of(llm, [*system, USER], IN_SYSTEM_FIELD, tools=TOOLS) == expected


@pytest.mark.parametrize(
    ("template", "messages"),
    [
        ("Use no tools. " + TURNS, [SYSTEM, *HISTORY]),
        ("{% if tools %}You have tools.{% endif %}" + TURNS, HISTORY),
        ("{{ tools | tojson }}" + TURNS, HISTORY),
        (IN_SYSTEM_FIELD, HISTORY),
        (NO_SYSTEM, HISTORY),
        (DROPS_SYSTEM, [SYSTEM, *HISTORY]),
    ],
    ids=["the word", "a hint", "no calls", "system field", "no system", "drops system"],
)
def test_tools_calls_and_results_reach_any_prompt_once(llm, template, messages):
    prompt = prompt_of(llm, messages, template, tools=TOOLS)
    for part in (json.dumps(TOOLS[0]), '{"day": 2}', "Sunny"):
        assert prompt.count(part) == 1


def test_what_a_template_renders_is_left_to_it(llm):
    results_only = [USER, {"role": "assistant", "content": "f()"}, HISTORY[-1]]
    assert prompt_of(llm, results_only, TURNS) == rendered(llm, results_only, TURNS)
    twice = {"tools": TOOLS, "chat_template_kwargs": {"tools": TOOLS}}
    assert prompt_of(llm, [USER], NATIVE, **twice) == rendered(llm, [USER], NATIVE, tools=TOOLS)


def test_a_function_is_a_tool(llm):
    def forecast():
        """Tomorrow's weather."""

    assert "Tomorrow's weather" in prompt_of(llm, [USER], TURNS, tools=[forecast])
    for tools in ("forecast", ["forecast"], [lambda day: day]):
        with pytest.raises(InvalidRequestError, match=r"^tools"):
            prompt_of(llm, [USER], TURNS, tools=tools)


def test_the_word_developer_is_not_the_role(llm):
    messages = [SYSTEM | {"role": "developer"}]
    assert prompt_of(llm, messages, "A developer: " + TURNS) == "A developer: [system]Be brief."


def test_a_template_may_be_a_file(llm, tmp_path):
    path = tmp_path / "my.jinja"
    path.write_text(TURNS, "utf-8-sig")
    assert prompt_of(llm, [USER], path) == prompt_of(llm, [USER], str(path)) == "[user]Rain?"
    with pytest.raises(InvalidRequestError, match="neither Jinja nor a readable file"):
        prompt_of(llm, [USER], "missing.jinja")


def test_a_template_that_is_chosen_by_name_decides_how_calls_are_read(tiny):
    pretrained = AutoTokenizer.from_pretrained(tiny("llama"))
    pretrained.chat_template = {"default": TURNS, "coder": "<function=f><parameter=k>" + TURNS}
    assert Tokenizer(pretrained).markup("coder").calls is QWEN_XML


@pytest.mark.slow
def test_the_real_client_gets_the_same_prompt(tiny, llm):
    with local_server(tiny("llama"), {"chat_template": IN_SYSTEM_FIELD}) as client:
        reply = client.chat.completions.create(
            model="m", messages=[USER], tools=TOOLS, extra_body={"return_token_ids": True}
        )
    prompt = llm.get_tokenizer().decode(reply.prompt_token_ids)
    assert prompt == prompt_of(llm, [USER], IN_SYSTEM_FIELD, tools=TOOLS)
    assert "forecast" in prompt
