"""No column is dropped or obeyed without a word."""

import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from octavo import ConfigError
from tests.support.jsonl import read_rows, write_rows

MESSAGES = [{"role": "user", "content": "Hi"}]
TEMPLATE = (
    "{{ tools | tojson }}{{ mood if mood is defined else '-' }}{{ messages[-1].content }}"
    "{{ '>' if add_generation_prompt }}"
)
CHATS = [
    {"tools": [{"function": {"name": "f", "parameters": {"a": 1}}}]},
    {"tools": [{"function": {"name": "g", "parameters": {"b": 2}}}]},
    {"chat_template_kwargs": {"mood": "calm"}},
    {"chat_template_kwargs": {"other": 1}, "add_generation_prompt": False},
    {},
]


def write_chats(name):
    names = ["messages", "tools", "chat_template_kwargs", "add_generation_prompt"]
    rows = [dict.fromkeys(names) | {"messages": MESSAGES} | chat for chat in CHATS]
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name)
    elif name.endswith(".csv"):
        with open(name, "w", newline="") as file:
            cells = [["" if v is None else json.dumps(v) for v in row.values()] for row in rows]
            csv.writer(file).writerows([names, *cells])
    else:
        write_rows(name, rows)


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv", "in.parquet"])
def test_chats_are_rendered_as_transformers_renders_them(batch, worker, monkeypatch, name):
    tokenizer = worker._client.tokenizer.pretrained
    monkeypatch.setattr(tokenizer, "chat_template", TEMPLATE)
    write_chats(name)
    log = batch(name, "out.jsonl")["log"]
    assert "override the job's: add_generation_prompt, chat_template_kwargs, tools." in log

    for row, chat in zip(read_rows("out.jsonl"), CHATS, strict=True):
        options = {"add_generation_prompt": True} | chat | chat.get("chat_template_kwargs", {})
        expected = tokenizer.apply_chat_template(MESSAGES, **options)
        assert row["prompt_token_ids"] == expected["input_ids"]


def test_settings_are_named_and_can_be_kept_as_data(batch):
    rows = [{"id": index, "prompt": "a", "label": "x"} for index in range(150)]
    rows[-1] |= {"N": 3, "seed": 7, "prompt_logprobs": 1}
    write_rows("in.jsonl", rows)
    log = batch("in.jsonl", "obeyed.jsonl", "--max-tokens", 2)["log"]
    assert "--data-columns n,prompt_logprobs,seed" in log
    assert "label" not in log
    assert len(read_rows("obeyed.jsonl")[-1]["outputs"]) == 3

    flags = ["--data-columns", "N,seed", "--data-columns", "prompt_logprobs", "--max-tokens", 2]
    assert "column" not in batch("in.jsonl", "kept.jsonl", *flags)["log"]
    batch(write_rows("plain.jsonl", [{"id": 149, "prompt": "a"}]), "out.jsonl", "--max-tokens", 2)
    kept = read_rows("kept.jsonl")[-1]
    assert (kept["N"], kept["seed"], kept["input_prompt_logprobs"]) == (3, 7, 1)
    assert kept["outputs"] == read_rows("out.jsonl")[0]["outputs"]

    with pytest.raises(ConfigError, match="data_columns was"):
        batch("in.jsonl", "kept.jsonl", "--max-tokens", 2)
    with pytest.raises(ConfigError, match="id is no setting"):
        batch("in.jsonl", "other.jsonl", "--data-columns", "id")


@pytest.mark.parametrize(
    ("row", "flags", "name"),
    [
        ({"prompt": "a", "tools": [{"name": "f"}]}, [], "tools"),
        ({"prompt": "a", "continuation": "b"}, [], "continuation"),
        ({"prompt": "ab", "temperature": 0}, ["--task", "score"], "temperature"),
        ({"messages": MESSAGES, "response_format": {}}, [], "response_format"),
        ({"prompt": "a", "temprature": 0}, [], "temprature"),
        ({"custom_id": 1, "url": "/v1/completions", "body": {"prompt": "a"}, "n": 2}, [], "n"),
    ],
)
def test_a_column_that_only_looks_like_a_setting_is_named(batch, row, flags, name):
    summary = batch(write_rows("in.jsonl", [row]), "out.jsonl", *flags)
    assert summary["log"].count("only passes through") == 1
    assert f"The column '{name}' only passes through" in summary["log"]
    assert (summary["status"], read_rows("out.jsonl")[0][name]) == (0, row[name])


def test_quotes_in_tsv_are_kept_and_pointed_out_once(batch):
    Path("in.tsv").write_text('id\tprompt\n1\t"To be"\n2\t"open\n3\tclosed"\n')
    log = batch("in.tsv", "out.jsonl")["log"]
    assert [row["prompt"] for row in read_rows("out.jsonl")] == ['"To be"', '"open', 'closed"']
    assert log.count("starts with a quote") == log.count("in.tsv, line 2: a cell") == 1
