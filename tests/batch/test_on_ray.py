"""Jobs on a real Ray, and things that die."""

import gc
import json

import pytest
import ray

from octavo import SamplingParams, map_dataset
from octavo.batch.config import BatchConfig
from octavo.batch.job import open_job
from octavo.batch.pipeline import run_pass
from tests.support.batch_jobs import ROWS, num_saved, start
from tests.support.examples import examples, run
from tests.support.jsonl import read_rows, write_rows
from tests.support.ray_nodes import ENGINE, processes
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.ray]


@pytest.fixture(scope="module")
def second_node(shared_ray):
    """With one logical GPU, like the head."""
    with shared_ray.node(num_cpus=1, num_gpus=1) as node:
        yield node


async def test_a_pass_that_lost_chunks_frees_its_gpus_for_the_next(second_node, tiny, tmp_path):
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


async def test_the_stage_on_a_users_dataset(second_node, llm, tiny):
    """Its engine spans both nodes, since neither has two GPUs."""
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=1)
    dataset = ray.data.from_items([*ROWS, {"id": 200, "prompt": ""}], override_num_blocks=1)
    rows = map_dataset(dataset, tiny("llama"), params, tensor_parallel_size=2).take_all()

    *good, bad = sorted(rows, key=lambda row: row["id"])
    assert bad["error"]["message"] == "prompt is empty"
    expected = llm.generate([row["prompt"] for row in ROWS], params)
    for row, output in zip(good, expected, strict=True):
        logprobs = output.outputs[0].logprobs.arrays.logprobs[:, 0].tolist()
        assert row["outputs"][0]["logprobs"] == pytest.approx(logprobs, abs=1e-4)
    await eventually(ray.available_resources, lambda free: free.get("GPU") == 2, 0.2)


async def test_a_submitted_job_outlives_a_node_and_equals_llm(
    shared_ray, second_node, llm, tiny, tmp_path
):
    address = shared_ray.jobs_address
    others = set(processes(ENGINE))
    write_rows(tmp_path / "in's.jsonl", [row | {"seed": row["id"]} for row in ROWS] + ["{"])
    with start(tiny("llama"), "in's.jsonl", "out.jsonl", "--address", address, cwd=tmp_path) as job:
        await eventually(lambda: num_saved(tmp_path) or job.poll(), bool)
        gpus = [e.environ()["CUDA_VISIBLE_DEVICES"] for e in set(processes(ENGINE)) - others]
        shared_ray.kill(second_node)
        log, _ = job.communicate()
    assert (gpus, job.returncode) == (["0", "0"], 3), log
    assert json.loads(log)["rows"] == 201

    params = [SamplingParams(max_tokens=12, ignore_eos=True, seed=row["id"]) for row in ROWS]
    expected = llm.generate([row["prompt"] for row in ROWS], params)
    assert [
        (row["id"], row["outputs"][0]["token_ids"], row["outputs"][0]["text"])
        for row in read_rows(tmp_path / "out.jsonl")[:-1]
    ] == [(i, out.outputs[0].token_ids, out.outputs[0].text) for i, out in enumerate(expected)]


def test_the_example_in_the_docs(shared_ray, capsys):
    [(_, code)] = examples("ray")
    run(code)
    assert "'finish_reason'" in capsys.readouterr().out
