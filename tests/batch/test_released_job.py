"""A job that the release began is finished by this code; see tests/released/README.md."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

from octavo.batch.config import YAML_SECTIONS, BatchConfig
from octavo.batch.worker import Worker
from octavo.cluster.config.yaml_file import read_yaml
from tests.support.forking import forked_children
from tests.support.jsonl import read_rows
from tests.support.released import RELEASED, approximately

JOB = RELEASED / "job"
# The `batch` fixture names a model of its own, and a flag overrides the file.
COMMAND = ["--config", "job.yaml", "--model", "model"]
EXPECTED = read_rows(JOB / "uninterrupted.jsonl")
UNREADABLE = "unreadable"  # the driver refuses this row each time, so it is never saved


@pytest.fixture(scope="module")
def worker():
    """Replaces the one that `batch` would use."""
    options = read_yaml(JOB / "job.yaml", *YAML_SECTIONS)
    config = BatchConfig.parse(options | {"model": str(JOB / "model")})
    with forked_children():
        worker = Worker(config, config.engine_config())
    yield worker
    worker._client.close()


@pytest.fixture
def rows_run(worker, monkeypatch):
    """The results of the rows that reach the engine."""
    results = []
    run = worker.run

    async def recording(*arguments):
        result = await run(*arguments)
        results.append(result)
        return result

    monkeypatch.setattr(worker, "run", recording)
    return results


def saved_numbers():
    """Rows are numbered from 1."""
    numbers = set()
    for path in JOB.glob("output.jsonl.octavo/results/*.arrow"):
        numbers.update(pa.ipc.open_stream(path.read_bytes()).read_all()["number"].to_pylist())
    return numbers


def prompts_of(rows):
    return sorted(row.get("prompt_token_ids", []) for row in rows if row["error"] is None)


def test_it_resumes_and_runs_only_the_unsaved_rows(batch, rows_run):
    saved = saved_numbers()
    unsaved = [
        row
        for number, row in enumerate(EXPECTED, 1)
        if number not in saved and row["id"] != UNREADABLE
    ]
    assert min(len(saved), len(unsaved)) >= 6
    shutil.copytree(JOB, ".", dirs_exist_ok=True)

    summary = batch(*COMMAND)

    assert (summary["resumed_rows"], len(rows_run)) == (len(saved), len(unsaved))
    assert prompts_of(rows_run) == prompts_of(unsaved)
    assert read_rows("output.jsonl") == approximately(EXPECTED)
    assert summary["status"] == 3  # two rows have errors


def test_from_the_start_it_has_the_same_identity_and_output(batch):
    shutil.copytree(JOB, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.octavo"))
    assert batch(*COMMAND)["resumed_rows"] == 0
    assert read_rows("output.jsonl") == approximately(EXPECTED)

    manifest = Path("output.jsonl.octavo/job.json")
    now = json.loads(manifest.read_text())
    released = json.loads((JOB / manifest).read_text())
    assert now["identity"] == released["identity"]
