import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from octavo.engine.structured import ReasoningBlock
from octavo.text.markup import ParserNames, detect_markup
from octavo.text.parsers.events import Content, Reasoning, ToolCall
from octavo.text.parsers.harmony import HarmonyParser
from octavo.text.parsers.tagged import TaggedParser
from tests.support.markup import published_template

ARGUMENTS = '{"s": "}{\\"</tool_call>", "o": {"n": 1.50}}'
CALL = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
LLAMA = f'{{"type": "function", "name": "g", "parameters": {ARGUMENTS}}}'
F = ToolCall("f", ARGUMENTS)
G = ToolCall("g", ARGUMENTS)
TYPED = {
    "$defs": {"List": {"type": "array"}},
    "properties": {
        "s": {"type": "string"},
        "n": {"type": "number"},
        "b": {"type": "boolean"},
        "l": {"$ref": "#/$defs/List"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "any": {},
    },
}
SCHEMAS = {"f": TYPED, "g": None}
FINAL = "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"

# By the name of a published template: reasoning, a call, and other markers.
FORMATS = {
    "qwen3": ["<think>a</think>", f"<tool_call>\n{CALL}\n</tool_call>", "<think>", "</think>"],
    "llama3_1": ["<think>a</think>", f"<|python_tag|>{LLAMA}", LLAMA, "<|tool_call|>"],
    "mistral_nemo": ["<think>a</think>", f"[TOOL_CALLS][{CALL}]", "[TOOL_CALLS]", CALL],
    "mistral_medium_3_5": [
        "[THINK]a[/THINK]",
        f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}",
        *["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"],
    ],
    "qwen3_5_think": [
        "<think>a</think>",
        "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>",
        *["<think>", "</think>", "<function=f>", "<parameter=s>", "</parameter>", "</function>"],
    ],
    "gptoss": [
        f"<|channel|>analysis<|message|>a{NEXT}",
        f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{ARGUMENTS}",
        *[FINAL, NEXT, "<|call|>", "<|start|>", "<|message|>", " to=functions.g", "{}"],
    ],
    "gemma4": [
        "<|channel>thought\na<channel|>",
        '<|tool_call>call:f{s:<|"|>a<|"|>}<tool_call|>',
        *["<|channel>thought", "<channel|>", "<|tool_call>call:", "<tool_call|>"],
    ],
}
TEMPLATES = {name: published_template(name) for name in FORMATS}


def parse(pieces, name="qwen3", phase="undecided", is_cut_off=False, response_template=None):
    """Neighbouring texts of one kind are joined."""
    markup = detect_markup(TEMPLATES.get(name, ""), (), response_template, ParserNames())
    if markup.calls is None:
        parser = HarmonyParser("<|start|>assistant", SCHEMAS)
    else:
        parser = TaggedParser(ReasoningBlock(*markup.tags, phase), markup.calls, SCHEMAS)
    events = [event for piece in pieces for event in parser.push(piece)]

    joined = []
    for event in events + parser.finish(is_cut_off):
        if isinstance(event, ToolCall):
            joined.append(event)
        elif joined and type(joined[-1]) is type(event):
            joined[-1] = type(event)(joined[-1].text + event.text)
        elif event.text:
            joined.append(event)
    return joined


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=150)
@given(st.data())
def test_any_split_gives_the_unsplit_result(name, data):
    parts = st.sampled_from([*FORMATS[name], *'<{}[]" \n;f\\']) | st.sampled_from(FORMATS[name])
    text = "".join(data.draw(st.lists(parts, max_size=12)))
    text = text[: len(text) - data.draw(st.sampled_from([0, 0, 1, 3, 9]))]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    how = name, data.draw(st.sampled_from(["undecided", "reasoning", "answer"]))
    how += (data.draw(st.booleans()),)

    events = parse([text], *how)
    assert parse(pieces, *how) == parse(text, *how) == events
    for call in (event for event in events if isinstance(event, ToolCall)):
        assert (call.name in SCHEMAS, type(json.loads(call.arguments))) == (True, dict)


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_is_cut_off_anywhere_is_content(name):
    reasoning, call, *_ = FORMATS[name]
    call = call.removesuffix("\n</tool_call>")
    assert [type(event) for event in parse(reasoning + call, name)] == [Reasoning, ToolCall]
    for length in range(call.index("f") + 1, len(call)):
        thought, content = parse(reasoning + call[:length], name, is_cut_off=True)
        assert (thought, type(content)) == (Reasoning("a"), Content)
        assert content.text == call[:length] or name == "gptoss"


@pytest.mark.parametrize("name", FORMATS)
def test_what_a_published_template_writes_is_read_back(name):
    arguments = {"s": "  12\n</parameter> é", "n": 1.5, "b": True, "l": [1, "a"], "maybe": "x"}
    call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": arguments}}
    thought = dict.fromkeys(["reasoning", "reasoning_content", "thinking"], "Hm.")
    ask = [{"role": "user", "content": "Go"}]
    reply = {"role": "assistant", "content": "", "tool_calls": [call], **thought}
    common = {"chat_template": TEMPLATES[name], "bos_token": "", "eos_token": ""}
    common |= {"enable_thinking": True}
    [prompt], _ = render_jinja_template([ask], add_generation_prompt=True, **common)
    [whole], _ = render_jinja_template([[*ask, reply]], **common)

    phase = "reasoning" if prompt.endswith("<think>\n") else "undecided"
    output = whole.removeprefix(prompt)
    for end_token in ("<|im_end|>", "<|eot_id|>", "<|tool_response>"):
        output = output.partition(end_token)[0]
    *thoughts, found = parse(output, name, phase)
    assert thoughts == [Reasoning("Hm.")] * ("Hm." in output)
    assert (found.name, json.loads(found.arguments)) == ("f", arguments)


@pytest.mark.parametrize(
    ("text", "events"),
    [
        (
            f"Well.\n<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call>Done",
            [Content("Well."), F, F, Content("Done")],
        ),
        (f"<|python_tag|>{LLAMA}; {LLAMA}", [G, G]),
        (f" {LLAMA}", [G]),
        (f"<|tool_call|>[\n  {CALL},\n  {CALL}\n]", [F, F]),
        (f"[{CALL}]<tool_call>[{CALL}] [1] is my source", [F, F, Content("[1] is my source")]),
        ('<tool_call>{"arguments": {"a": 1}, "name": "f"}', [ToolCall("f", '{"a": 1}')]),
        (f"<tool_call>no <tool_call>{CALL}", [Content("<tool_call>no"), F]),
        ("\n<think>\n a\n</think>\n\n  b\n", [Reasoning(" a"), Content("  b\n")]),
        (
            f"<think>Or <tool_call>{CALL}</think>No",
            [Reasoning(f"Or <tool_call>{CALL}"), Content("No")],
        ),
        (f"<think>So <tool_call>{CALL}</tool_call>", [Reasoning("So"), F]),
        (f"<think>{CALL}", [Reasoning(CALL)]),
        (f"<think></think>{CALL}", [F]),
    ],
)
def test_hermes_and_llama(text, events):
    assert parse([text]) == parse(text) == events


def test_a_call_in_reasoning_that_is_cut_off_was_only_considered():
    text = f"So <tool_call>{CALL}</tool_call>"
    assert parse(text, phase="reasoning", is_cut_off=True) == [Reasoning(text)]


@pytest.mark.parametrize(
    "text",
    [
        " a < b <tool \n",
        "a <think>b</think>",
        f"For example {CALL}",
        f"For example [{CALL}]",
        '{"name": "h", "arguments": {}}',
        '{"name": ["f"], "arguments": {}}',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "arguments": {"a": NaN}}',
        '{"name": "f", "arguments": {"a": 1e999}}',
        '{"name": "f", "arguments": {"a": ' + "[" * 5000 + "]" * 5000 + "}}",
        "<tool_call>{oops}",
        '[ {"name": "h"}, 1]',
        "[[ ",
    ],
    ids=lambda text: text[:40],
)
def test_anything_else_is_content_to_the_letter(text):
    assert parse(text) == [Content(text)]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *[("s", "1", "1"), ("s", "\n x\n", "\n x\n"), ("s", '"a"', '"a"'), ("unknown", "1", "1")],
        *[("n", "1", 1), ("n", "1 or 2", "1 or 2"), ("b", "false", False), ("b", "1", "1")],
        *[("maybe", "None", None), ("maybe", "7", "7"), ("any", "[1]", [1]), ("any", "a", "a")],
    ],
)
def test_an_xml_value_is_typed_by_its_schema(key, text, value):
    output = f"<function=f><parameter={key}>\n{text}\n</parameter></function>"
    [call] = parse([output], "qwen3_5_think")
    assert call.arguments == json.dumps({key: value})


def test_harmony_names_its_recipient_before_or_after_the_channel():
    before = f" to=functions.f<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>"
    preamble = f"<|channel|>commentary<|message|>Wait.{NEXT}"
    assert parse(preamble + before, "gptoss") == [Content("Wait."), F]
    assert parse(f"{FINAL}Hi<|return|>", "gptoss") == [Content("Hi")]
    hosted = "<|channel|>analysis to=python<|message|>1"
    assert parse(hosted, "gptoss") == [Content("to=python 1")]


def test_a_checkpoints_response_template_describes_another_format():
    calls = {
        "open_pattern": r"\[call (?P<name>\w+)\]",
        "close": "[end]",
        "content": "json",
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    template = {"fields": {"thinking": {"open": "((", "close": "))"}, "tool_calls": calls}}
    events = parse('((a))A[call f]{"n": 1}[end]B[call h]{}[end]', "", response_template=template)
    call = ToolCall("f", '{"n": 1}')
    assert events == [Reasoning("a"), Content("A"), call, Content("B[call h]{}[end]")]
