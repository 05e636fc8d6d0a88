"""A job on its own private Ray, which dies with the driver."""

import asyncio
from contextlib import suppress

import psutil
import pytest

from tests.support.batch_jobs import FLAGS, ROWS, num_saved, start
from tests.support.jsonl import read_rows, write_rows
from tests.support.ray_nodes import ENGINE, processes
from tests.support.serving import is_alive, users_environment
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.ray]


async def test_a_killed_engine_and_then_a_killed_driver(batch, tiny, tmp_path):
    job = [tiny("llama"), write_rows("in.jsonl", ROWS), "out.jsonl", "--device", "cpu"]
    with start(*job, env=users_environment()) as driver:
        await eventually(lambda: num_saved(tmp_path), bool)
        started = psutil.Process(driver.pid).children(recursive=True)
        [engine] = processes(ENGINE)
        engine.kill()
        [restarted] = await eventually(lambda: set(processes(ENGINE)) - {engine}, bool, 0.5)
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
