import asyncio
import errno
import json
import os
import shutil
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from random import Random

import pytest

from octavo import ConfigError
from octavo.batch import worker as worker_module
from octavo.batch.checkpoint import Checkpoint
from octavo.batch.config import StageConfig
from octavo.batch.worker import BrokenEngineError
from octavo.engine.errors import EngineLostError
from octavo.engine.limits import Limits
from octavo.engine.request import Delta
from octavo.records.files import File
from tests.support.jsonl import read_rows, write_rows
from tests.support.tiny_models import edit_config, random_prompts

ROWS = [{"id": index, "prompt": "The same prompt"} for index in range(100)]


def fill_the_disk(patch, after):
    """From the `after`th file on."""
    calls = iter(range(after))

    def fsync(descriptor):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, "")

    patch.setattr(os, "fsync", fsync)


@pytest.mark.slow
@pytest.mark.parametrize(("num_files", "num_saved"), [(3, 64), (5, 100), (6, 100)])
def test_a_full_disk_loses_nothing_saved(batch, monkeypatch, num_files, num_saved):
    write_rows("in.jsonl", ROWS)
    with monkeypatch.context() as patch:
        patch.setattr("octavo.batch.row_store._SHARED_PREFIX", 10)  # so chunks have 32 rows
        fill_the_disk(patch, num_files)
        with pytest.raises(ConfigError, match=r"cannot write .*: No space left on device"):
            batch("in.jsonl", "out.jsonl")
    assert not list(Path().rglob("*.partial"))

    assert batch("in.jsonl", "out.jsonl", "--overwrite")["resumed_rows"] == num_saved
    batch("in.jsonl", "undisturbed.jsonl")
    assert Path("out.jsonl").read_bytes() == Path("undisturbed.jsonl").read_bytes()


def test_a_checkpoint_of_version_1_resumes(batch, monkeypatch):
    write_rows("in.jsonl", ROWS[:3])
    with monkeypatch.context() as patch:
        fill_the_disk(patch, 1)
        with pytest.raises(ConfigError):
            batch("in.jsonl", "out.jsonl")
    manifest = json.loads(Path("out.jsonl.octavo/job.json").read_text())
    assert (manifest["version"], manifest["identity"]["settings"]) == (1, {"format": "jsonl"})
    stored = Path(__file__).with_name("results-v1.arrow")
    for name in ("a.arrow", "twice.arrow"):
        shutil.copy(stored, f"out.jsonl.octavo/results/{name}")
    Path("out.jsonl.octavo/results/damaged.arrow").write_bytes(stored.read_bytes()[:-40])

    assert batch("in.jsonl", "out.jsonl")["resumed_rows"] == 1
    assert [row["outputs"][0]["text"] == "saved" for row in read_rows("out.jsonl")] == [0, 1, 0]


def test_seeds_come_from_the_id_and_the_jobs_seed(batch):
    def samples(rows, name, *flags):
        batch(write_rows("in.jsonl", rows), name, *flags)
        return {row["id"]: tuple(row["outputs"][0]["token_ids"]) for row in read_rows(name)}

    first = samples(ROWS[:20], "a.jsonl")
    assert len(set(first.values())) == 20
    assert samples(ROWS[19::-1], "b.jsonl") == first
    assert not set(samples(ROWS[:20], "c.jsonl", "--seed", 1).values()) & set(first.values())


def test_only_the_same_job_may_touch_an_output(batch, tiny):
    shutil.copytree(tiny("llama"), "model")
    job = [write_rows("in.jsonl", ROWS[:3]), "out.jsonl", "--model", "model"]
    batch(*job)
    written = Path("out.jsonl").stat().st_mtime_ns
    assert batch(*job, "--max-num-seqs", 2, "--replicas", 3)["generated_tokens"] == 0

    def refused(reason, *flags):
        with pytest.raises(ConfigError, match=f"{reason}.*--overwrite"):
            batch(*job, *flags)

    refused("max_tokens was not set, and is 3", "--max-tokens", 3)
    refused("dtype was not set, and is float16", "--dtype", "float16")
    refused("quantization was not set, and is int8", "--quantization", "int8")
    refused("kv_cache_dtype was not set, and is fp8", "--kv-cache-dtype", "fp8")
    edit_config(Path("model"), rms_norm_eps=1)
    refused("the model is not the same")
    write_rows("in.jsonl", ROWS[:2])
    refused("in.jsonl changed")
    shutil.rmtree("out.jsonl.octavo")
    refused("out.jsonl exists")
    with (
        Checkpoint(File.at("out.jsonl.octavo")).scratch(),
        pytest.raises(ConfigError, match="another run"),
    ):
        batch(*job, "--overwrite")
    assert Path("out.jsonl").stat().st_mtime_ns == written

    assert batch(*job, "--overwrite")["rows"] == len(read_rows("out.jsonl")) == 2


def test_shuffled_rows_that_share_a_prefix_share_a_chunk(batch, worker, monkeypatch):
    prefixes = random_prompts(*[64] * 12, seed=5)
    rows = [{"prompt_token_ids": [*prefix, tail]} for prefix in prefixes for tail in range(10)]
    Random(0).shuffle(rows)
    chunks = {}
    run = worker.run

    def spy(request, tokens):
        prefix = tuple(json.loads(request)["prompt_token_ids"][:64])
        chunks.setdefault(prefix, []).append(tokens)  # one counter per chunk
        return run(request, tokens)

    monkeypatch.setattr(worker, "run", spy)
    assert batch(write_rows("in.jsonl", rows), "out.jsonl")["cached_tokens"] == 12 * 9 * 64
    assert all(len(set(map(id, counters))) == 1 for counters in chunks.values())


class FragileClient:
    """Dies, with all its requests, a moment after it is given the token 0."""

    def __init__(self, *_):
        self.failure = None
        self.tokenizer = None
        self.limits = Limits(9, 99, 0, 16, 99, [])

    def close(self):
        pass

    def submit(self, request):
        async def stream():
            await asyncio.sleep(0.001 if request.prompt_token_ids == [0] else 0.02)
            self.failure = "killed" if request.prompt_token_ids == [0] else self.failure
            if self.failure:
                raise EngineLostError(self.failure)
            yield [Delta("", 0, [1], finish_reason="length")]

        return nullcontext(stream())


async def run_on_fragile_engines(monkeypatch, token_ids):
    monkeypatch.setattr(worker_module, "EngineClient", FragileClient)
    config = StageConfig(model="none", engine={"skip_tokenizer_init": True})
    worker = worker_module.Worker(config, config.engine_config())
    requests = (json.dumps({"prompt_token_ids": [i], "key": "0"}) for i in token_ids)
    return await asyncio.gather(*(worker.run(request, Counter()) for request in requests))


async def test_a_row_that_kills_engines_fails_alone(monkeypatch):
    results = await run_on_fragile_engines(monkeypatch, [1, 2, 0, 3, 4])
    assert "lost 4 times" in results.pop(2)["error"]["message"]
    assert [row["outputs"][0]["token_ids"] for row in results] == [[1]] * 4


async def test_an_engine_that_always_dies_is_not_blamed_on_the_rows(monkeypatch):
    with pytest.raises(BrokenEngineError, match="keeps failing: killed"):
        await run_on_fragile_engines(monkeypatch, [0] * 9)
