import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo.text.parsers.tool_calls import ToolCallParser

ARGUMENTS = '{"s": "}{\\"</tool_call>", "o": {"n": 1}}'
CALL = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
LLAMA = f'{{"type": "function", "name": "g", "parameters": {ARGUMENTS}}}'
F = ("f", ARGUMENTS)
G = ("g", ARGUMENTS)


def parse(pieces):
    parser = ToolCallParser(["f", "g"])
    content = ""
    calls = {}
    for index, piece in enumerate(pieces, 1):
        text, parts = parser.push(piece, is_last=index == len(pieces))
        content += text
        for part in parts:
            name, arguments = calls.get(part.index, (part.name, ""))
            calls[part.index] = name, arguments + part.arguments
    return content, list(calls.values())


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>", "", [F]),
        (
            f"Well.\n<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call>Done",
            "Well.Done",
            [F, F],
        ),
        (f"<|python_tag|>{LLAMA}; {LLAMA}", "", [G, G]),
        (f" {LLAMA}", "", [G]),
        (f"<|tool_call|>[\n  {CALL},\n  {CALL}\n]", "", [F, F]),
        (f"[{CALL}]<tool_call>[{CALL}] [1] is my source", "[1] is my source", [F, F]),
        ('<tool_call>{"arguments": {"a": 1}, "name": "f"}', "", [("f", '{"a": 1}')]),
        ('{"name": "f", "arguments": {"a": ', "", [("f", '{"a": ')]),
    ],
)
def test_calls(text, content, calls):
    assert parse([text]) == parse(text) == (content, calls)


@pytest.mark.parametrize(
    "text",
    [
        " a < b <tool \n",
        f"For example {CALL}",
        '{"name": "h", "arguments": {}}',
        "<tool_call>{oops}",
        '{"a',
        '[ {"name": "h"}, 1]',
        f"For example [{CALL}]",
        "[[ ",
    ],
)
def test_anything_else_is_content_to_the_letter(text):
    assert parse(text) == (text, [])


@given(
    st.lists(
        st.sampled_from([CALL, LLAMA, "<tool_call>", "</tool_call>", *'<{}[]" ;a\\']), min_size=1
    )
)
def test_pieces_never_matter(pieces):
    assert parse(pieces) == parse(["".join(pieces)]) == parse("".join(pieces))
