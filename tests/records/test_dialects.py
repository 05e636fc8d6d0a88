"""A row is read the same whatever the other rows hold."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo import ConfigError
from octavo.records.files import File
from octavo.records.reader import read_records

ROW = {"prompt": "Hi", "tags": ["a", "b"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("records")


def read(path, text=None):
    if text is not None:
        path.write_text(text)
    return list(read_records(File.at(path), ["prompt"], None))


@given(st.lists(st.text('a", ', min_size=1).filter(str.strip), min_size=1), st.booleans())
def test_in_tsv_quotes_are_text_and_a_line_is_a_row(folder, prompts, has_ids):
    start = "1\t" if has_ids else ""
    lines = ["id\tprompt" if has_ids else "prompt", *(start + prompt for prompt in prompts)]
    records = read(folder / "a.tsv", "\n".join(lines))
    assert [record.fields["prompt"] for record in records] == prompts
    assert [bool(record.note) for record in records] == [p.lstrip()[0] == '"' for p in prompts]


@pytest.mark.parametrize(("name", "quoting"), [("a.csv", "MINIMAL"), ("a.tsv", "ALL")])
def test_a_spreadsheets_tabs_and_quotes(folder, name, quoting):
    prompts = ['"To be"', "two\nlines", "a\ttab"]
    with (folder / name).open("w", newline="") as file:
        writer = csv.writer(file, "excel-tab", quoting=getattr(csv, f"QUOTE_{quoting}"))
        writer.writerows([("id", "prompt"), *enumerate(prompts)])
    assert [record.fields["prompt"] for record in read(folder / name)] == prompts


@pytest.mark.parametrize("text", ['prompt\tid\n"a\nb"\t1\n', 'id\tprompt\n1\t"a\nb"\n'])
def test_a_spreadsheets_line_break_in_tsv_is_refused(folder, text):
    with pytest.raises(ConfigError, match=r"seems to span lines.*rename the file to \.csv"):
        read(folder / "a.tsv", text)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (json.dumps(ROW, indent=2), [1]),
        ('{"prompt": "Hi",\n "tags": [\n"a",\n"b"\n]}', [1]),
        ("\n" + json.dumps(ROW, indent=2) + "\n\n" + json.dumps(ROW, indent=2) + "\n", [2, 10]),
        ('{"prompt": "Hi"\n, "tags": ["a", "b"]\n}', [1]),
        (json.dumps([ROW, ROW], indent=2), [1, 2]),
        (f"{json.dumps(ROW)}\n{json.dumps(ROW)}", [1, 2]),
    ],
    ids=["indented", "wrapped", "several", "comma first", "array", "lines"],
)
def test_json_is_parsed_whole(folder, name, text, lines):
    assert [record[:3] for record in read(folder / name, text)] == [(n, ROW, None) for n in lines]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("value", [ROW, [ROW]])
def test_a_broken_document_gives_no_rows_of_its_pieces(folder, name, value):
    with pytest.raises(ConfigError, match=r"line \d: not valid JSON"):
        read(folder / name, json.dumps(value, indent=2).replace('"a",', '"a"'))
    with pytest.raises(ConfigError, match="line 1: not valid JSON"):
        read(folder / name, "// a comment\n" + json.dumps(value, indent=2))


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_broken_first_lines_cost_only_themselves(folder, name):
    records = read(folder / name, '{"prompt": "a",\n' * 2 + json.dumps(ROW))
    assert [record.problem is None for record in records] == [False, False, True]


def test_parquet_columns_of_one_name_are_all_kept(folder):
    cells = [["a"], [1], [2], [3]]
    pq.write_table(pa.table(cells, ["prompt", "x", "x", "column_3"]), folder / "a.parquet")
    [record] = read(folder / "a.parquet")
    assert record.fields == {"prompt": "a", "x": 1, "column_3_": 2, "column_3": 3}

    pq.write_table(pa.table(cells[:2], ["prompt", "prompt"]), folder / "a.parquet")
    with pytest.raises(ConfigError, match="two columns are called 'prompt'"):
        read(folder / "a.parquet")
