import json
import re

import pyarrow
import pyarrow.parquet
import pytest
from typer.testing import CliRunner

from octavo import LLM, ConfigError, Perplexity
from octavo.cli.documents import read_documents
from octavo.cli.main import app

TEXTS = ["007", 'Café, "two";\nlines', "NA"]
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
CSV = 'id,text\n1,007\n2,"Café, ""two"";\nlines"\n3,NA\n'


def read(tmp_path, name, content, column=None, lines=False, encoding=None):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [document.text for document in read_documents(path, column, None, lines, encoding)]


def run(*arguments, **options):
    arguments = ["perplexity", *map(str, arguments)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False, **options)
    assert result.exit_code == 0
    return result.stdout


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.jsonl", "\n" + JSONL.replace('"text"', '"Text"') + '\n{"text": ""}'),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=2)),
        ("a.CSV", CSV),
        ("a.csv", "Document\n" + CSV),
        ("a.csv", 'id, text\n1, 007\n2, "Café, ""two"";\nlines"\n3, NA'),
        ("a.csv", 'sep=;\nMy corpus;\n\nID; Text \n1;007\n;\n2;"Café, ""two"";\nlines"\n3;NA'),
        ("a.csv", 'text\tid\n007\t1\n"Café, ""two"";\nlines"\t2\nNA\n'),
        ("a.csv", 'text\n007\n"Café, ""two"";\nlines"\nNA\n'),
    ],
)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]
)
def test_files_as_people_save_them(tmp_path, name, content, encoding, newline):
    assert read(tmp_path, name, content.replace("\n", newline).encode(encoding)) == TEXTS


@pytest.mark.parametrize("texts", [['"Hello," she said', "b"], ['"Open', "b", 'closed"']])
def test_quotes_in_plain_tsv_are_text(tmp_path, texts):
    assert read(tmp_path, "a.tsv", "id\ttext\n" + "".join(f"1\t{t}\n" for t in texts)) == texts


def test_parquet(tmp_path):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"Body": [*TEXTS, None]}), path)
    assert [d.text for d in read_documents(path, "body", None, False, None)] == TEXTS


def test_plain_text_is_one_document_or_one_a_line(tmp_path):
    content = "é a\r\n\r\n b\u2028c\r\n"
    assert read(tmp_path, "a.txt", content) == ["é a\n\n b\u2028c"]
    assert read(tmp_path, "a.txt", content, lines=True) == ["é a", " b\u2028c"]
    assert read(tmp_path, "a.txt", b"\xe9", encoding="cp1252") == ["é"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"a\n\xe9 b", "line 2: this is not utf-8.*--encoding"),
        ("a.txt", " \n", "holds no text"),
        ("a.jsonl", JSONL + "{oops", "line 4: not valid JSON"),
        ("a.jsonl", '{"body": "a"}', r"line 1: no column is called text.*\['body'\]"),
        ("a.jsonl", JSONL + '{"prompt": "a"}', "line 4: no column is called text;"),
        ("a.jsonl", '{"text": 7}', "line 1: 'text' must be text"),
        ("a.csv", "a,b\n1,2\n", "no header row"),
        ("a.csv", "text,Text\n1,2\n", "two columns"),
        ("a.csv", CSV + "4,a,b\n", "line 6: .*3 cells under 2 columns"),
        ("a.csv", CSV + '4,"open\n5,b\n', "line 6: not valid CSV"),
        ("a.parquet", "text", "as Parquet"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, name, content)


def test_results_are_llms(tiny, tmp_path):
    (path := tmp_path / "a.csv").write_text(CSV)
    expected = LLM(tiny("llama")).perplexity(TEXTS, window=8, stride=3, add_bos=False)
    flags = ["--window", 8, "--stride", 3, "--no-add-bos"]
    corpus = Perplexity.of_corpus(expected)
    assert json.loads(run(tiny("llama"), path, *flags, "--json")) == corpus.to_json() | {
        "documents": [{"line": n, **r.to_json()} for n, r in zip([2, 3, 5], expected, strict=True)]
    }
    assert re.search(rf"Corpus.*{corpus.perplexity:.2f}", run(tiny("llama"), path, *flags))


def test_t5_reads_sources_and_a_refusal_names_the_line(tiny, tmp_path):
    (path := tmp_path / "a.csv").write_text("source,target\nin,out\n")
    [expected] = LLM(tiny("t5")).perplexity("out", sources="in")
    assert json.loads(run(tiny("t5"), path, "--json"))["logprob"] == expected.logprob
    path.write_text("source,target\nin,out\n,out\n")
    with pytest.raises(ConfigError, match="line 3: source is empty"):
        run(tiny("t5"), path)


def test_show_colours_the_text_and_disarms_it(tiny, tmp_path):
    (path := tmp_path / "a.txt").write_text("[red]🙂 \x1b]0;title\x07")
    shown = run(tiny("llama"), path, "--show", env={"FORCE_COLOR": "1", "TERM": "xterm-256color"})
    first_line = shown.splitlines()[0]
    assert "\x1b[1;31m🙂" in first_line  # four surprising bytes
    assert re.sub(r"\x1b\[[\d;]*m", "", first_line) == r"<s>[red]🙂 \x1b]0;title\x07"
    assert "\x1b]" not in shown
