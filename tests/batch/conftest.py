"""Whole jobs on a real engine process, with a plain loop in place of Ray Data."""

import asyncio
import json
from collections import Counter
from contextlib import nullcontext

import pyarrow as pa
import pytest
from typer.testing import CliRunner

from octavo import LLM
from octavo.batch import pipeline
from octavo.batch.config import StageConfig
from octavo.batch.row_store import read_chunk
from octavo.batch.worker import Worker
from octavo.cli import batch as command
from octavo.cli.main import app
from tests.support.forking import forked_children


@pytest.fixture(scope="session")
def llm(tiny):
    return LLM(tiny("llama"), device="cpu")


@pytest.fixture(scope="session")
def worker(tiny):
    config = StageConfig(model=tiny("llama"), engine={"device": "cpu"})
    with forked_children():
        worker = Worker(config, config.engine_config())
    yield worker
    worker._client.close()


@pytest.fixture
def batch(worker, tmp_path, monkeypatch):
    """`batch(*arguments)` runs the command in a new folder, and returns its summary."""

    async def run_requests(requests, tokens):
        return await asyncio.gather(*(worker.run(request, tokens) for request in requests))

    def run_pass(row_store, num_rows, config):
        worker._config = config
        for chunk in map(read_chunk, row_store.queue_unsaved(16)):
            tokens = Counter()
            results = asyncio.run(run_requests(chunk["request"].to_pylist(), tokens))
            columns = {
                "number": chunk["number"],
                "result": list(map(json.dumps, results)),
                "failed": [result["error"] is not None for result in results],
            }
            yield pipeline.Finished(pa.table(columns), tokens, 1.0)

    def run(*arguments):
        arguments = [
            "batch",
            "--model",
            worker._engine_config.model,
            "--json",
            *map(str, arguments),
        ]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        return json.loads(result.stdout) | {"status": result.exit_code, "log": result.stderr}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pipeline, "run_pass", run_pass)
    monkeypatch.setattr(command, "_ray", nullcontext)
    monkeypatch.setattr(command, "stop_on_signals", lambda: None)
    return run
