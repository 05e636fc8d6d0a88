"""What a saved result must be for a job to take it."""

import json
import shutil
import uuid
from pathlib import Path
from random import Random

import pytest

from octavo import ConfigError
from octavo.batch.checkpoint import Checkpoint
from octavo.batch.job import Job
from octavo.records.files import File
from tests.support import peft_oracle
from tests.support.jsonl import write_rows
from tests.support.tiny_models import edit_config

STATE = Path("out.jsonl.octavo")
ROWS = [{"id": index, "prompt": f"Row {index}"} for index in range(40)]  # chunks have 16


@pytest.fixture
def interrupted(batch, monkeypatch):
    """Runs a job until all its rows are saved. Returns the files of results."""

    def stop(_):
        raise ConfigError("stopped")

    def run(source, *flags):
        with monkeypatch.context() as patch:
            patch.setattr(Job, "write", stop)
            with pytest.raises(ConfigError, match="stopped"):
                batch(source, "out.jsonl", *flags)
        return sorted(STATE.glob("results/*.arrow"))

    return run


def assert_equals_an_undisturbed_run(batch, source):
    batch(source, "undisturbed.jsonl")
    assert Path("out.jsonl").read_bytes() == Path("undisturbed.jsonl").read_bytes()


def flip(path, bit):
    content = bytearray(path.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    path.write_bytes(content)


def as_released(files):
    for file in files:
        file.rename(file.with_stem(uuid.uuid4().hex))
    manifest = json.loads((STATE / "job.json").read_text())
    del manifest["arithmetic"]
    (STATE / "job.json").write_text(json.dumps(manifest))


def test_any_flipped_bit_is_noticed(interrupted):
    [file] = interrupted(write_rows("in.jsonl", ROWS[:3]))
    for bit in Random(0).sample(range(8 * file.stat().st_size), 200):
        flip(file, bit)
        assert [saved.results for saved in Checkpoint(File.at(STATE)).saved()] == [None]
        flip(file, bit)


def test_only_a_damaged_files_rows_run_again(batch, interrupted):
    files = interrupted(write_rows("in.jsonl", ROWS))
    smallest = min(files, key=lambda file: file.stat().st_size)
    flip(smallest, 4 * smallest.stat().st_size)
    summary = batch("in.jsonl", "out.jsonl")
    assert summary["resumed_rows"] == 32
    assert "1 saved file(s) are damaged" in summary["log"]
    assert_equals_an_undisturbed_run(batch, "in.jsonl")


def test_a_damaged_manifest_is_named(batch, interrupted):
    interrupted(write_rows("in.jsonl", ROWS[:3]))
    manifest = STATE / "job.json"
    intact = manifest.read_text()
    for key in ("identity", "input", "sha256", "settings", "finished"):
        manifest.write_text(intact.replace(f'"{key}"', '"x"'))
        with pytest.raises(ConfigError, match=r"job\.json is damaged"):
            batch("in.jsonl", "out.jsonl")


def test_other_arithmetic_cannot_finish_a_job(batch, interrupted):
    interrupted(write_rows("in.jsonl", ROWS[:3]), "--device", "cpu")
    for flag, value, message in [
        ("--kernel-backend", "reference", "kernel_backend was cpu, and is reference"),
        ("--device", "cuda", "kernel_backend was cpu, and is triton"),
        ("--tensor-parallel-size", 2, "tensor_parallel_size was 1, and is 2"),
        ("--batch-invariant", "--enforce-eager", "batch_invariant was False, and is True"),
    ]:
        with pytest.raises(ConfigError, match=message):
            batch("in.jsonl", "out.jsonl", flag, value)
    assert batch("in.jsonl", "out.jsonl", "--block-size", 8)["resumed_rows"] == 3


def test_the_release_stored_no_arithmetic_so_any_resumes(batch, interrupted):
    flags = ["--kernel-backend", "reference"]
    as_released(interrupted(write_rows("in.jsonl", ROWS[:3]), *flags))
    assert batch("in.jsonl", "out.jsonl", *flags)["resumed_rows"] == 3


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.tsv", 'prompt\tid\na\t1\nb\t2\n"c\t3\nd"\t4\n'),
        (
            "in.csv",
            "messages,tools\n"
            + '"[{""role"": ""user"", ""content"": ""a""}]",\n' * 2
            + '"[{""role"": ""user"", ""content"": ""a""}]",[{}]\n',
        ),
    ],
    ids=["quotes", "tools"],
)
def test_rows_that_the_release_read_otherwise_run_again(batch, interrupted, name, content):
    Path(name).write_text(content)
    as_released(interrupted(name))
    summary = batch(name, "out.jsonl")
    assert summary["resumed_rows"] == 2
    assert "differently from row 3 on" in summary["log"]
    assert_equals_an_undisturbed_run(batch, name)


def test_a_released_job_can_keep_its_tools_as_data(batch, interrupted):
    write_rows("in.jsonl", [{"prompt": "a", "tools": "hammer, saw"}])
    flags = ["--chat", "--data-columns", "tools"]
    as_released(interrupted("in.jsonl", *flags))
    manifest = json.loads((STATE / "job.json").read_text())
    del manifest["identity"]["settings"]["data_columns"]
    (STATE / "job.json").write_text(json.dumps(manifest))

    with pytest.raises(ConfigError, match=r"(?s)tools must be JSON.*--data-columns tools"):
        batch("in.jsonl", "out.jsonl", "--chat")
    assert batch("in.jsonl", "out.jsonl", *flags)["resumed_rows"] == 1


def test_an_adapters_base_is_part_of_the_job(batch, tiny):
    base = shutil.copytree(tiny("llama"), Path("base"))
    peft_oracle.two_adapters(tiny("llama"))[0].save_pretrained("adapter")
    edit_config(Path("adapter"), "adapter_config.json", base_model_name_or_path="base")
    job = [write_rows("in.jsonl", ROWS[:1]), "out.jsonl", "--model", "adapter"]
    batch(*job)
    edit_config(base, rms_norm_eps=1)
    with pytest.raises(ConfigError, match="the model is not the same"):
        batch(*job)
