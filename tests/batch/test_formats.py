import gzip
import json
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from octavo import ConfigError, SamplingParams
from octavo.batch import destination
from tests.support.jsonl import read_rows, write_rows

MESSAGES = [{"role": "user", "content": "Hi"}]
PROMPTS = ["007", 'Café, "two";\nlines', "NA"]
CSV = 'id,prompt,temperature,Label\na,007,0.5,007\nb,"Café, ""two"";\nlines",,NA\nc,NA,0,\n'
ROWS = [
    {"id": "a", "prompt": PROMPTS[0], "temperature": 0.5, "Label": "007"},
    {"id": "b", "prompt": PROMPTS[1], "temperature": None, "Label": "NA"},
    {"id": "c", "prompt": PROMPTS[2], "temperature": 0, "Label": ""},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def test_rows_equal_llms(batch, llm):
    settings = {"seed": 0, "n": 2, "logprobs": 2, "prompt_logprobs": 1, "stop": ["e"]}
    rows = [
        {"prompt": "Hello"} | settings,
        {"prompt_token_ids": [5, 6, 7], "sampling_params": settings},
        {"messages": MESSAGES} | settings,
    ]
    assert batch(write_rows("in.jsonl", rows), "out.jsonl", "--max-tokens", 9)["status"] == 0

    params = SamplingParams(max_tokens=9, **settings)
    expected = llm.generate(["Hello", [5, 6, 7]], params) + llm.chat(MESSAGES, params)
    for number, (row, output) in enumerate(zip(read_rows("out.jsonl"), expected, strict=True), 1):
        assert (row["id"], row["error"]) == (f"row-{number}", None)
        assert row["prompt_token_ids"] == output.prompt_token_ids
        scores = output.prompt_logprobs.arrays
        assert row["prompt_logprobs"] == [None, *scores.logprobs[1:, 0].tolist()]
        assert row["prompt_top_token_ids"] == [None, *scores.token_ids[1:, 1:].tolist()]
        for ours, sample in zip(row["outputs"], output.outputs, strict=True):
            assert ours == {
                "text": sample.text,
                "token_ids": sample.token_ids,
                "finish_reason": sample.finish_reason,
                "cumulative_logprob": sample.cumulative_logprob,
                "logprobs": sample.logprobs.arrays.logprobs[:, 0].tolist(),
                "top_token_ids": sample.logprobs.arrays.token_ids[:, 1:].tolist(),
                "top_logprobs": sample.logprobs.arrays.logprobs[:, 1:].tolist(),
            }


def test_scoring_equals_llms(batch, llm):
    rows = [{"Text": "A long text. " * 30}, {"Text": "The cat", "continuation": " sat"}]
    batch(write_rows("in.jsonl", rows), "out.jsonl", "--task", "score", "--column", "text")
    whole, pair = (row["score"] for row in read_rows("out.jsonl"))
    assert whole["perplexity"] == llm.perplexity(rows[0]["Text"])[0].perplexity
    assert pair.items() >= llm.loglikelihood([("The cat", " sat")])[0]._asdict().items()


def test_bad_rows_cost_only_themselves(batch):
    rows = [{"id": f"r{index}", "prompt": f"Row {index}"} for index in range(100)]
    rows[10]["prompt"] = "x" * 300
    rows[20]["prompt"] = ""
    rows[30] = '{"id": "r30", "prompt": "'
    summary = batch(write_rows("in.jsonl", rows), "out.jsonl")

    results = read_rows("out.jsonl")
    assert (summary["status"], summary["rows"], summary["errors"]) == (3, 100, 3)
    assert [row["id"] for row in results] == [f"r{index}" for index in range(100)]
    assert sum(len(row["outputs"]) for row in results) == 97
    long, empty, malformed = (row["error"] for row in results if row["error"])
    assert (long["line"], empty["line"], malformed["line"]) == (11, 21, 31)
    assert "max_model_len" in long["message"]
    assert (empty["message"], malformed["input"]) == ("prompt is empty", rows[30])
    assert batch("in.jsonl", "out.jsonl")["status"] == 3


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"id": 1, "prompt": "b"}, "id 1 is a duplicate of the one in in.jsonl, line 1"),
        ({"prompt": 7}, "prompt must be text"),
        ({"prompt": "\ud800"}, "lone surrogate"),
        ({"prompt": "a", "messages": MESSAGES}, "both given"),
        ({"question": "a"}, "--column"),
        ({"prompt_token_ids": "[1,"}, "must be JSON"),
        ({"prompt": "a", "max_tokens": "many"}, "max_tokens should be a valid integer"),
        ({"prompt": "a", "top_p": 2}, "top_p must be"),
        ({"prompt": "a", "return_logits": True}, "not supported in a batch"),
        ({"prompt": "a", "sampling_params": {"top_kk": 1}}, "did you mean 'top_k'"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_row_error_names_its_cause(batch, row, message):
    batch(write_rows("in.jsonl", [{"id": 1, "prompt": "a"}, row]), "out.parquet")
    good, bad = pq.read_table("out.parquet").to_pylist()
    assert (good["error"], bad["error"]["line"]) == (None, 2)
    assert message in bad["error"]["message"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.jsonl", "\n" + JSONL.replace('"prompt"', '"Prompt"').replace("\n", "\n\n")),
        ("in.json", json.dumps(ROWS, indent=1)),
        ("in.csv", CSV),
        ("in.csv.gz", CSV),
        ("in.csv", "My prompts\n\n" + CSV.replace("id,prompt,t", "ID, PROMPT ,T") + ",,,\n"),
        (
            "in.csv",
            'id;prompt;temperature;Label;\na;007;0,5;007;\nb;"Café, ""two"";\nlines";;NA;\nc;NA;0',
        ),
    ],
    ids=["jsonl", "json", "csv", "gzip", "titled", "semicolons"],
)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_files_as_people_save_them(batch, name, content, encoding, newline):
    data = content.replace("\n", newline).encode(encoding)
    Path(name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    batch(name, "out.jsonl")
    batch(write_rows("clean.jsonl", ROWS), "expected.jsonl")
    actual = read_rows("out.jsonl")
    expected = read_rows("expected.jsonl")
    for row in actual + expected:
        del row["temperature"]  # passes through as it was written
    assert actual == expected
    assert [(row["prompt"], row["Label"]) for row in actual[::2]] == [("007", "007"), ("NA", "")]


def test_a_stray_quote_or_byte_costs_one_line(batch):
    Path("in.csv").write_bytes(b'id,prompt\na,"open\nb,fine\nc,caf\xe9\nd,"quoted"\ne,x,y\n')
    batch("in.csv", "out.jsonl")
    failed = {row["id"]: row["error"] is not None for row in read_rows("out.jsonl")}
    assert failed == {"a": True, "b": False, "c": True, "d": False, "e": True}


def test_a_folder_and_a_glob_give_shards(batch, llm, monkeypatch):
    monkeypatch.setattr(destination, "_SHARD_ROWS", 2)
    Path("in/deep").mkdir(parents=True)
    Path("in/a.txt").write_text("007\n\nNA\n")
    write_rows("in/deep/b.jsonl", ['"bare"'])
    for ignored in ("README.md", ".hidden.txt", "_SUCCESS"):
        Path("in", ignored).write_text("no prompt")

    for _ in range(2):  # the output inside the input does not change it
        batch("in", "in/out", "--format", "parquet")
    assert [pq.read_metadata(f"in/out/part-0000{i}.parquet").num_rows for i in (0, 1)] == [2, 1]
    assert pq.read_table("in/out")["prompt"].to_pylist() == ["007", "NA", "bare"]
    batch("in/a*.txt", "chat", "--chat")
    [chat] = llm.chat([{"role": "user", "content": "007"}])
    assert read_rows("chat/part-00000.jsonl")[0]["prompt_token_ids"] == chat.prompt_token_ids


def test_another_filesystem(batch):
    import fsspec

    memory = fsspec.filesystem("memory")
    memory.pipe("/bucket/in/a.jsonl", JSONL.encode())
    batch("fsspec+memory://bucket/in/*.jsonl", "fsspec+memory://bucket/out.jsonl")
    batch(write_rows("in.jsonl", ROWS), "out.jsonl")
    assert memory.cat("/bucket/out.jsonl") == Path("out.jsonl").read_bytes()


def test_parquet_columns_keep_their_types(batch):
    columns = {
        "id": pa.array([7, 8], pa.int16()),
        "prompt": ["a", None],
        "max_tokens": [2.0, float("nan")],
        "when": pa.array([datetime(2020, 1, 2, tzinfo=UTC), None], pa.timestamp("ns", "UTC")),
        "price": [Decimal("1.50"), None],
        "blob": [b"\xff", b""],
        "error": ["mine", None],
    }
    pq.write_table(pa.table(columns), "in.parquet")
    batch("in.parquet", "out.parquet")
    expected = pq.read_table("in.parquet").rename_columns({"error": "input_error"})
    expected = expected.drop_columns("max_tokens")  # NaN equals nothing
    assert pq.read_table("out.parquet").select(expected.column_names) == expected

    batch("in.parquet", "out.jsonl")
    first, second = read_rows("out.jsonl")
    assert (first["when"], first["price"], first["blob"]) == (
        "2020-01-02T00:00:00+00:00",
        "1.50",
        "/w==",
    )
    assert (len(first["outputs"][0]["token_ids"]), second["max_tokens"]) == (2, None)


def test_json_columns_that_fit_no_one_type_become_text(batch):
    rows = [
        {"prompt": "a", "mixed": 1, "meta": {"x": 1}, "empty": {}, "huge": 2**70},
        {"prompt": "b", "mixed": "one", "meta": {"y": [2.5]}, "late": True},
    ]
    batch(write_rows("in.jsonl", rows), "out.parquet")
    assert pq.read_table("out.parquet", columns=[*rows[0], "late"]).to_pydict() == {
        "prompt": ["a", "b"],
        "mixed": ["1", "one"],
        "meta": [{"x": 1, "y": None}, {"x": None, "y": [2.5]}],
        "empty": ["{}", None],
        "huge": [str(2**70), None],
        "late": [None, True],
    }


def test_openai_format(batch, llm):
    greedy = {"model": "m", "temperature": 0}
    calls = [
        ("/v1/chat/completions", greedy | {"messages": MESSAGES, "logprobs": True}),
        ("/v1/completions", greedy | {"prompt": ["a", "b"]}),
        ("/v1/perplexity", {"prompt": "The cat"}),
        ("/v1/moderations", {"input": "a"}),
        ("/v1/completions", {"model": "other", "prompt": "a"}),
        ("/v1/completions", {"prompt": "a", "stream": True}),
        ("/v1/chat/completions", {"messages": "Hi"}),
    ]
    rows = [
        {"custom_id": f"c{index}", "method": "POST", "url": url, "body": body, "tag": index}
        for index, (url, body) in enumerate(calls)
    ]
    batch(write_rows("in.jsonl", rows), "out.jsonl", "--served-model-name", "m", "--max-tokens", 5)

    results = read_rows("out.jsonl")
    assert [(row["custom_id"], row["tag"]) for row in results] == [(f"c{i}", i) for i in range(7)]
    assert [row["error"]["param"] for row in results[3:]] == ["url", "model", "stream", "messages"]
    chat, completion, perplexity = (row["response"]["body"] for row in results[:3])
    params = SamplingParams(temperature=0, max_tokens=5)
    [choice] = ChatCompletion.model_validate(chat).choices
    assert choice.message.content == llm.chat(MESSAGES, params)[0].outputs[0].text
    assert [choice.text for choice in Completion.model_validate(completion).choices] == [
        output.outputs[0].text for output in llm.generate(["a", "b"], params)
    ]
    assert perplexity["perplexity"] == llm.perplexity("The cat")[0].perplexity


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["none.jsonl", "out.jsonl"], "no input file was found at none.jsonl"),
        (["in.jsonl", "out.csv"], "must be a .jsonl or .parquet file or a folder"),
        (["in.jsonl", "in.jsonl", "--overwrite"], "both the input and the output"),
        (["in.jsonl", "out.jsonl", "--column", "body"], "no row can run. in.jsonl, line 1: body"),
        (["in.jsonl", "out.jsonl", "--task", "score", "--top-k", 3], "top_k is for generating"),
        (["in.jsonl", "out.jsonl", "--config", "bad.yaml"], "did you mean 'replicas'"),
    ],
)
def test_a_job_that_cannot_start_says_why(batch, arguments, message):
    write_rows("in.jsonl", ROWS)
    Path("bad.yaml").write_text("replica: 2")
    with pytest.raises(ConfigError, match=message):
        batch(*arguments)
    assert read_rows("in.jsonl") == ROWS


def test_the_shipped_yaml_with_flags_over_it(batch):
    shipped = Path(__file__).parents[2] / "configs/batch.yaml"
    batch(write_rows("in.jsonl", ROWS), "out.jsonl", "--config", shipped, "--max-tokens", 1)
    assert [len(row["outputs"][0]["logprobs"]) for row in read_rows("out.jsonl")] == [1, 1, 1]


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_awkward_columns_cost_no_other_row(batch, output):
    rows = [
        {"custom_id": "x", "id": 0, "prompt": "a", "error": 1, "input_error": 2, "mixed": 1.5},
        {"id": 1, "prompt": "a", "mixed": True, "\ud83d": 1, "prompt_logprobs": float("nan")},
        '{"id": 2, "prompt": "a", "deep": ' + "[" * 900 + "]" * 900 + "}",
        {"id": 3, "prompt": "a", "prompt_token_ids": [1]},
    ]
    assert batch(write_rows("in.jsonl", rows), output)["errors"] == 2
    found = read_rows(output) if output == "out.jsonl" else pq.read_table(output).to_pylist()
    assert [row["id"] for row in found] == [0, 1, 2, 3]
    assert (found[0]["input_input_error"], found[0]["input_error"]) == (1, 2)
    assert str(found[1]["mixed"]).lower() == "true"
    assert "nested" in found[2]["error"]["message"]
    assert "both given" in found[3]["error"]["message"]


def test_a_date_that_python_cannot_hold_costs_one_row(batch):
    when = pa.array([0, 2**40], pa.timestamp("s"))
    pq.write_table(pa.table({"prompt": ["a", "b"], "when": when}), "in.parquet")
    batch("in.parquet", "out.jsonl")
    assert [row["error"] and row["error"]["line"] for row in read_rows("out.jsonl")] == [None, 2]


def test_a_space_in_a_quoted_header_is_not_padding(batch):
    Path("in.csv").write_text('prompt,"a, b"\nx, y\n')
    batch("in.csv", "out.jsonl")
    assert read_rows("out.jsonl")[0]["a, b"] == " y"
