"""Jobs on a real Ray, and things that die."""

import asyncio
import gc
import json
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest
import ray

from octavo import SamplingParams, map_dataset
from octavo.batch.config import BatchConfig
from octavo.batch.job import open_job
from octavo.batch.pipeline import run_pass
from tests.support.examples import examples, run
from tests.support.jsonl import read_rows, write_rows
from tests.support.local_server import free_port
from tests.support.ray_nodes import SMALL, processes, ray_nodes
from tests.support.serving import is_alive, users_environment
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.ray]

ENGINE = "octavo.replicas.process.main"
ROWS = [{"id": index, "prompt": f"Row {index}"} for index in range(200)]
# Few rows at once, so that the job lasts long enough to be disturbed.
FLAGS = ["--max-tokens", "12", "--ignore-eos", "--logprobs", "0", "--max-num-seqs", "1"]


@contextmanager
def start(model, *arguments, **options):
    command = [sys.executable, "-m", "octavo", "batch", "--model", model, "--json", *FLAGS]
    command += arguments
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()  # or a test that timed out would wait for it


def num_saved(folder):
    return len(list(folder.glob("out.jsonl.octavo/results/*.arrow")))


async def test_a_killed_engine_and_then_a_killed_driver(batch, tiny, tmp_path):
    job = [tiny("llama"), write_rows("in.jsonl", ROWS), "out.jsonl", "--device", "cpu"]
    others = processes(ENGINE)
    with start(*job, env=users_environment()) as driver:
        await eventually(lambda: num_saved(tmp_path), bool)
        started = psutil.Process(driver.pid).children(recursive=True)
        [engine] = set(processes(ENGINE)) & set(started)
        engine.kill()
        [restarted] = await eventually(
            lambda: set(processes(ENGINE)) - {*others, engine}, bool, 0.2
        )
        before = num_saved(tmp_path)
        await eventually(lambda: num_saved(tmp_path), lambda now: now > before)
        started += psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    await eventually(lambda: is_alive(restarted), lambda alive: not alive)
    for process in filter(is_alive, started):  # Ray's agents would linger for a minute
        with suppress(psutil.NoSuchProcess):
            process.kill()

    saved = num_saved(tmp_path)
    summary = await asyncio.to_thread(batch, "in.jsonl", "out.jsonl", *FLAGS)
    assert saved <= summary["resumed_rows"] < 200
    assert summary["generated_tokens"] == 12 * (200 - summary["resumed_rows"])
    await asyncio.to_thread(batch, "in.jsonl", "undisturbed.jsonl", *FLAGS)
    assert read_rows("out.jsonl") == read_rows("undisturbed.jsonl")


@pytest.fixture(scope="module")
def cluster():
    """Two nodes with one logical GPU each."""
    dashboard = {"dashboard_host": "127.0.0.1", "dashboard_port": free_port()}
    with ray_nodes(include_dashboard=True, num_cpus=2, num_gpus=1, **dashboard) as nodes:
        worker = nodes.add_node(num_cpus=1, num_gpus=1, **SMALL)
        yield nodes, worker, "http://{dashboard_host}:{dashboard_port}".format(**dashboard)


async def test_a_pass_that_lost_chunks_frees_its_gpus_for_the_next(cluster, tiny, tmp_path):
    config = BatchConfig(
        model=tiny("llama"),
        input=str(write_rows(tmp_path / "in.jsonl", ROWS)),
        output=str(tmp_path / "out.jsonl"),
        engine={"max_num_seqs": 1},
    )
    others = set(processes(ENGINE))
    gc.disable()  # a driver that waits for a GPU may never collect
    try:
        with open_job(config) as job:
            job.read()
            chunks = run_pass(job._row_store, len(ROWS), config)
            first = next(chunks)
            engine, _ = set(processes(ENGINE)) - others
            engine.parent().kill()
            assert sum(len(chunk.results) for chunk in [first, *chunks]) < len(ROWS)
        await eventually(ray.available_resources, lambda free: free.get("GPU") == 2, 0.2)
    finally:
        gc.enable()


async def test_a_submitted_job_outlives_a_node_and_equals_llm(cluster, llm, tiny, tmp_path):
    nodes, worker, address = cluster
    others = set(processes(ENGINE))
    write_rows(tmp_path / "in's.jsonl", [row | {"seed": row["id"]} for row in ROWS] + ["{"])
    with start(tiny("llama"), "in's.jsonl", "out.jsonl", "--address", address, cwd=tmp_path) as job:
        await eventually(lambda: num_saved(tmp_path) or job.poll(), bool)
        gpus = [e.environ()["CUDA_VISIBLE_DEVICES"] for e in set(processes(ENGINE)) - others]
        nodes.remove_node(worker, False)
        log, _ = job.communicate()
    assert (gpus, job.returncode) == (["0", "0"], 3), log
    assert json.loads(log)["rows"] == 201

    params = [SamplingParams(max_tokens=12, ignore_eos=True, seed=row["id"]) for row in ROWS]
    expected = llm.generate([row["prompt"] for row in ROWS], params)
    assert [
        (row["id"], row["outputs"][0]["token_ids"], row["outputs"][0]["text"])
        for row in read_rows(tmp_path / "out.jsonl")[:-1]
    ] == [(i, out.outputs[0].token_ids, out.outputs[0].text) for i, out in enumerate(expected)]


def test_the_stage_on_a_users_dataset(cluster, llm, tiny):
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=1)
    dataset = ray.data.from_items([*ROWS, {"id": 200, "prompt": ""}], override_num_blocks=1)
    rows = map_dataset(dataset, tiny("llama"), params, replicas=1).take_all()

    *good, bad = sorted(rows, key=lambda row: row["id"])
    assert bad["error"]["message"] == "prompt is empty"
    expected = llm.generate([row["prompt"] for row in ROWS], params)
    assert [row["outputs"][0]["logprobs"] for row in good] == [
        output.outputs[0].logprobs.arrays.logprobs[:, 0].tolist() for output in expected
    ]


def test_the_example_in_the_docs(cluster, capsys):
    [(_, code)] = examples("ray")
    run(code)
    assert "'finish_reason'" in capsys.readouterr().out
